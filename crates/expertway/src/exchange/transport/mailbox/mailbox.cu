// The protocol of `mod.rs`, over NVSHMEM. Each thread holds one cursor, and its whole warp moves that cursor's pieces.
#include "ptx/system.cuh"

// NVSHMEM's public device calls, which are linked at run time.
extern "C" {
__device__ void nvshmemx_putmem_signal_nbi_warp(void* target, const void* source, u64 bytes, u64* signal, u64 value,
                                                int operation, int pe);
__device__ void nvshmemx_signal_op(u64* signal, u64 value, int operation, int pe);
__device__ int nvshmem_uint64_test(u64* signal, int comparison, u64 value);
__device__ void nvshmem_quiet();
}
constexpr int kSignalSet = 9, kAtLeast = 5;

constexpr u32 kLaunchChunks = 96;
// How often a waiting warp reads the status, which is across the PCIe bus.
constexpr u64 kStopPeriodNs = 100000;

// `kStore` keeps a launch's chunks for the `kDeliver` that follows, if a batch has too many for one launch.
enum class EW_REPR_C MailboxTask : u32 { kDeliver, kStore, kDrain, kDrainAndQuiet, kQuiet, kClear };

// The offsets in a rank's region, which starts with the `filled` signals. Each part has an entry for each mailbox, and
// `counts` has two.
struct EW_REPR_C MailboxLayout {
    u64 emptied, counts, inboxes, outboxes;
    u32 lanes, piece_bytes;
};

struct EW_REPR_C MailboxPeer {
    u32 pe;
    u32 index;  // this rank's, among that peer's peers
};

// A batch's chunks are sorted by channel: twice the peer's index, plus 1 for a send.
struct EW_REPR_C MailboxChunk {
    u8* address;
    u64 bytes;
    const u32* used;  // or null
    u32 record_bytes, channel;
};

// Host memory. The bytes that have been sent to each peer follow it.
struct EW_REPR_C MailboxStatus {
    u64 stop;  // set by the host, to end every batch
};

struct EW_REPR_C MailboxParams {
    MailboxLayout layout;
    u8* region;
    const MailboxPeer* peers;
    MailboxStatus* status;
    MailboxChunk* stored;
    u64 patience_ns;
    MailboxTask task;
    u32 peer_count;
    u32 first, count;  // `chunks` has this part of the batch, and `stored` those before it
    MailboxChunk chunks[kLaunchChunks];

    EW_DEVICE u64* words(u64 offset) const { return reinterpret_cast<u64*>(region + offset); }
    EW_DEVICE u8* box(u64 offset, u64 mailbox) const { return region + offset + mailbox * layout.piece_bytes; }
    EW_DEVICE u32 channel(u32 index) const { return index < first + count ? chunk(index).channel : ~0u; }
    EW_DEVICE const MailboxChunk& chunk(u32 index) const {
        return index < first ? stored[index] : chunks[index - first];
    }
};

// A part of a chunk that goes through a mailbox in one turn.
struct Piece {
    u8* address;
    u64 turn;
    u32 bytes, cursor;
};

// One direction of one mailbox, on its way through a batch.
class Cursor {
    const MailboxParams& p;
    u32 id, channel, chunk = 0;
    // The numbers of the chunk's first piece and of this cursor's next, and the bytes of the chunks before it.
    u64 first, number, passed = 0;

    // Finds the chunk that holds piece `number`. After the last, it records how far the channel has come.
    EW_DEVICE void seek() {
        const u32 piece_bytes = p.layout.piece_bytes;
        for (; p.channel(chunk) == channel; ++chunk) {
            const MailboxChunk& own = p.chunk(chunk);
            const u64 bytes = own.used ? min(own.bytes, u64{*own.used} * own.record_bytes) : own.bytes;
            if (const u64 offset = (number - first) * piece_bytes; offset < bytes) {
                const u32 length = min(bytes - offset, u64{piece_bytes});
                piece = {own.address + offset, number / p.layout.lanes, length, id};
                return;
            }
            first += (bytes + piece_bytes - 1) / piece_bytes, passed += bytes;
        }
        piece.bytes = 0;
        p.words(p.layout.counts)[id] = first;
        const bool counts_bytes = passed && id % 2 && id / 2 % p.layout.lanes == 0;
        if (counts_bytes) reinterpret_cast<u64*>(p.status + 1)[channel / 2] += passed;
    }

  public:
    // It has no bytes once the cursor is through.
    Piece piece = {};

    // `cursor` is twice the mailbox, plus 1 for sending.
    EW_DEVICE Cursor(const MailboxParams& params, u32 cursor) : p(params), id(cursor) {
        const u32 lanes = p.layout.lanes;
        channel = id / 2 / lanes * 2 + id % 2;
        if (channel >= 2 * p.peer_count) return;
        for (u32 end = p.first + p.count; chunk < end;) {
            const u32 middle = (chunk + end) / 2;
            p.channel(middle) < channel ? chunk = middle + 1 : end = middle;
        }
        first = p.words(p.layout.counts)[id];
        number = first + (id / 2 % lanes + lanes - first % lanes) % lanes;
        seek();
    }

    // Only NVSHMEM's own test makes what came before a signal visible. A plain load does not.
    EW_DEVICE bool is_ready() const {
        if (!piece.bytes) return false;
        return nvshmem_uint64_test(p.words(id % 2 ? p.layout.emptied : 0) + id / 2, kAtLeast, piece.turn + 1 - id % 2);
    }

    EW_DEVICE void advance() {
        number += p.layout.lanes;
        seek();
    }
};

template <class Word>
EW_DEVICE void copy_words(u8* target, const u8* source, u32 bytes) {
    constexpr u32 kBatch = 8;
    const u32 count = bytes / sizeof(Word);
    for (u32 first = lane_index(); first < count; first += kBatch * kWarpLanes) {
        Word words[kBatch];
#pragma unroll
        for (u32 i = 0; i < kBatch; ++i) {
            words[i] = load_relaxed_sys(reinterpret_cast<const Word*>(source) + min(first + i * kWarpLanes, count - 1));
        }
#pragma unroll
        for (u32 i = 0; i < kBatch; ++i) {
            if (first + i * kWarpLanes < count) reinterpret_cast<Word*>(target)[first + i * kWarpLanes] = words[i];
        }
    }
}

// The whole warp calls this, with the same piece. Chunks are made of 4-byte words.
EW_DEVICE void move_piece(const MailboxParams& p, const Piece& piece) {
    const MailboxLayout& layout = p.layout;
    const u32 mailbox = piece.cursor / 2, sends = piece.cursor % 2;
    const MailboxPeer peer = p.peers[mailbox / layout.lanes];
    const u32 theirs = peer.index * layout.lanes + mailbox % layout.lanes;
    u8* box = p.box(sends ? layout.outboxes : layout.inboxes, mailbox);
    u8 *target = sends ? box : piece.address, *source = sends ? piece.address : box;
    (reinterpret_cast<u64>(piece.address) | piece.bytes) % 16 ? copy_words<u32>(target, source, piece.bytes)
                                                              : copy_words<uint4>(target, source, piece.bytes);
    __syncwarp();
    if (sends) {
        nvshmemx_putmem_signal_nbi_warp(p.box(layout.inboxes, theirs), box, piece.bytes, p.words(0) + theirs,
                                        piece.turn + 1, kSignalSet, peer.pe);
    } else if (lane_index() == 0) {
        fence_sc_sys();
        nvshmemx_signal_op(p.words(layout.emptied) + theirs, piece.turn + 1, kSignalSet, peer.pe);
    }
    __syncwarp();
}

EW_DEVICE void deliver(const MailboxParams& p) {
    // A batch that was cut short has left its counts behind, and the region may now be another group's.
    const auto is_stopped = [&] { return __any_sync(kAllLanes, load_relaxed_sys(&p.status->stop)); };
    if (is_stopped()) return;
    const u32 warps = gridDim.x * blockDim.x / kWarpLanes;
    Cursor cursor(p, lane_index() * warps + warp_index() * gridDim.x + blockIdx.x);
    for (u64 next_look = now_ns() + kStopPeriodNs; __any_sync(kAllLanes, cursor.piece.bytes);) {
        const bool is_ready = cursor.is_ready();
        __syncwarp();
        const u32 ready = __ballot_sync(kAllLanes, is_ready);
        for (u32 rest = ready; rest; rest &= rest - 1) {
            const auto of_lane = [&](auto value) { return __shfl_sync(kAllLanes, value, __ffs(rest) - 1); };
            const auto [address, turn, bytes, id] = cursor.piece;
            u8* own = reinterpret_cast<u8*>(of_lane(reinterpret_cast<u64>(address)));
            move_piece(p, {own, of_lane(turn), of_lane(bytes), of_lane(id)});
        }
        if (is_ready) cursor.advance();
        if (ready || !__any_sync(kAllLanes, now_ns() >= next_look)) continue;
        if (is_stopped()) return;
        next_look = now_ns() + kStopPeriodNs;
    }
}

// Whether every outbox has been emptied in time.
EW_DEVICE bool drain(const MailboxParams& p) {
    const u32 lanes = p.layout.lanes;
    const u64 end = now_ns() + p.patience_ns;
    bool is_late = false;
    for (u32 mailbox = threadIdx.x; mailbox < p.peer_count * lanes; mailbox += blockDim.x) {
        const u64 turns = (p.words(p.layout.counts)[2 * mailbox + 1] + lanes - 1 - mailbox % lanes) / lanes;
        while (!is_late && !nvshmem_uint64_test(p.words(p.layout.emptied) + mailbox, kAtLeast, turns)) {
            is_late = now_ns() >= end;
        }
    }
    return !__syncthreads_or(is_late);
}

// Every task is in one kernel, since each kernel that calls NVSHMEM takes long to link. Only `kDeliver` has several
// blocks.
EW_DEVICE void serve_mailboxes(const MailboxParams& p) {
    if (p.task == MailboxTask::kDeliver) {
        deliver(p);
    } else if (p.task == MailboxTask::kStore) {
        for (u32 i = threadIdx.x; i < p.count; i += blockDim.x) p.stored[p.first + i] = p.chunks[i];
    } else if (p.task == MailboxTask::kClear) {
        for (u32 i = threadIdx.x; i < p.layout.inboxes / sizeof(u64); i += blockDim.x) p.words(0)[i] = 0;
    } else if (p.task == MailboxTask::kQuiet || drain(p)) {
        if (p.task != MailboxTask::kDrain && threadIdx.x == 0) nvshmem_quiet();
    }
}
