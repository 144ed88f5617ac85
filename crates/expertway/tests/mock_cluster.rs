//! Groups form on a mock cluster, whose mappings, NVLink fabric and NCCL can each be made to fail.
//!
//! Ranks are threads that are told of one another as processes of several machines. The mock driver runs only the kernel
//! that probes windows.
#![cfg(target_os = "linux")]

#[path = "../../expertway-jit/tests/mocks/mod.rs"]
mod mocks;

use std::sync::{Barrier, Mutex};
use std::time::Duration;
use std::{env, fs, thread};

use expertway::internal::deep_ep::{self, config_in_bytes};
use expertway::internal::set_interrupt;
use expertway::{Device, ExpertGroup, GroupConfig, Result};
use mocks::{Machine, pass, role};
use serde_json::{Value, json};

/// Runs `body` on a rank for each digit of `gpus`, which is its GPU. The same letter of `machines` is its machine.
fn on_ranks<T: Send>(
    (gpus, machines): (&str, &str),
    config: GroupConfig,
    body: impl Fn(usize, &Device, Result<ExpertGroup>) -> T + Sync,
) -> Vec<T> {
    let (gpus, machines) = (gpus.as_bytes(), machines.as_bytes());
    let (barrier, messages) = (Barrier::new(gpus.len()), Mutex::new(vec![Vec::new(); gpus.len()]));
    let disguise = |own: usize, peer: usize, message: &Vec<u8>| {
        let mut said: Value = serde_json::from_slice(message).unwrap();
        let Some(contact) = said.get_mut("hello").filter(|_| peer != own) else { return message.clone() };
        for (field, difference) in [("process", own ^ peer), ("machine", (machines[own] ^ machines[peer]).into())] {
            contact[field] = json!(contact[field].as_u64().unwrap() ^ difference as u64);
        }
        format!("{:1$}", said.to_string(), message.len()).into_bytes()
    };
    let run = |rank: usize| {
        let all_gather = |message: &[u8]| {
            messages.lock().unwrap()[rank] = message.to_vec();
            barrier.wait();
            let all = messages.lock().unwrap().clone();
            barrier.wait();
            Ok(all.iter().enumerate().flat_map(|(peer, message)| disguise(rank, peer, message)).collect())
        };
        let allocate = |bytes: usize, _| {
            let memory = vec![0u128; bytes.div_ceil(16)];
            Ok((memory.as_ptr() as usize, Box::new(memory) as _))
        };
        // SAFETY: the mock's memory is the host's, and no kernel uses it.
        let device = unsafe { Device::cuda((gpus[rank] - b'0').into()).unwrap().with_allocator(allocate) };
        body(rank, &device, ExpertGroup::new(&device, config, rank, all_gather))
    };
    thread::scope(|scope| {
        let threads: Vec<_> = (0..gpus.len()).map(|rank| scope.spawn(move || run(rank))).collect();
        threads.into_iter().map(|thread| thread.join().unwrap()).collect()
    })
}

fn config() -> GroupConfig {
    GroupConfig::new(128, 64, 256, 2)
}

/// The child's part of a test whose role is its GPUs and machines. It makes two groups, and prints what comes of them.
fn form_groups() -> bool {
    let Some(role) = role() else { return false };
    let (place, masks) = (role.split_once(' ').unwrap(), env::var_os("TEST_MASKS").is_some());
    for _ in 0..2 {
        let outcomes = on_ranks(place, config().mask_failed(masks), |_, _, group| match group {
            Ok(group) => format!("{:?}", group.nodes()),
            Err(error) => error.to_string(),
        });
        assert!(outcomes.iter().all(|outcome| *outcome == outcomes[0]), "{outcomes:?}");
        println!("outcome: {}", outcomes[0]);
    }
    true
}

struct Run {
    outcome: String,
    warnings: Vec<String>,
}

fn run(machine: &Machine, role: &str, variables: &[(&str, &str)]) -> Run {
    machine.clear_trace();
    let mut command = machine.this_test(role);
    let printed = pass(command.env("MOCK_GPUS", "90,90,90,90,90,90,90,90").envs(variables.iter().copied()));
    let after = |mark| printed.lines().filter_map(|line| Some(line.split_once(mark)?.1.to_owned())).collect::<Vec<_>>();
    assert_eq!(machine.trace("nccl breach"), [""; 0]);
    Run { outcome: after("outcome: ").pop().unwrap_or_default(), warnings: after("expertway: ") }
}

#[test]
fn a_mapping_that_fails_or_carries_no_data_splits_the_node_and_says_why() {
    if form_groups() {
        return;
    }
    let machine = Machine::in_cluster();
    let sound = run(&machine, "012 aaa", &[("MOCK_DOMAINS", "xxx")]);
    assert_eq!((&*sound.outcome, sound.warnings.len()), ("[[0, 1, 2]]", 0));
    // One machine needs neither the fabric nor NCCL, and the proof leaves nothing behind.
    assert_eq!([machine.trace("fabric"), machine.trace("nccl"), machine.trace("unmap dirty")].concat(), [""; 0]);

    for (fault, reason) in [
        ("refused 2 0", "rank 2 cannot share memory with rank 0: cuMemMap failed with CUDA_ERROR_INVALID_VALUE"),
        ("blank 2 0", "rank 2 loads 0x0 from the window of rank 0 instead of 0x"),
        ("deaf 2 0", "the window of rank 0 holds 0x0 after a store by rank 2 instead of 0x"),
        ("deaf 0 2", "the window of rank 2 holds 0x0 after a store by rank 0 instead of 0x"),
    ] {
        let Run { outcome, warnings } = run(&machine, "012 aaa", &[("MOCK_MAPPING", fault)]);
        assert_eq!(outcome, "[[0, 1], [2]]", "{fault}");
        assert!(warnings.len() == 1 && warnings[0].contains(reason), "{fault}: {warnings:?}");
        let error = run(&machine, "012 aaa", &[("MOCK_MAPPING", fault), ("TEST_MASKS", "")]).outcome;
        assert!(error.contains("`mask_failed` is set") && error.contains(reason), "{error}");
    }
}

#[test]
fn nccls_ban_on_peer_access_parts_only_different_gpus() {
    if form_groups() {
        return;
    }
    let machine = Machine::in_cluster();
    for (name, value, bans) in [
        ("NCCL_P2P_DISABLE", "1", true),
        ("NCCL_P2P_DISABLE", "0x1", true),
        ("NCCL_P2P_DISABLE", "0", false),
        ("NCCL_P2P_DISABLE", "2", false),
        ("NCCL_P2P_LEVEL", "LOC", true),
        ("NCCL_P2P_LEVEL", "0", true),
        ("NCCL_P2P_LEVEL", "NVL", false),
    ] {
        // Ordinals 0 and 2 are one GPU, as they can be in processes whose `CUDA_VISIBLE_DEVICES` differ.
        let Run { outcome, warnings } = run(&machine, "012 aaa", &[(name, value), ("MOCK_UUIDS", "aba")]);
        assert_eq!(outcome, if bans { "[[0, 2], [1]]" } else { "[[0, 1, 2]]" }, "{name}={value}");
        assert_eq!(warnings.concat().contains(&format!("rank 0 has {name}={value}")), bans, "{warnings:?}");
    }
    fs::write(machine.path(".nccl.conf"), "NCCL_DEBUG=WARN\nNCCL_P2P_DISABLE=1\n").unwrap();
    assert_eq!(run(&machine, "01 aa", &[]).outcome, "[[0], [1]]");
    assert_eq!(run(&machine, "01 aa", &[("NCCL_P2P_DISABLE", "0")]).outcome, "[[0, 1]]");
    let one_gpu = run(&machine, "00 aa", &[]);
    assert_eq!((&*one_gpu.outcome, one_gpu.warnings.len()), ("[[0, 1]]", 0));
}

const FOUR_MACHINES: &str = "01234567 aabbccdd";
const TWO_DOMAINS: (&str, &str) = ("MOCK_DOMAINS", "xxxxyyyy");

#[test]
fn each_nvlink_domain_forms_one_node() {
    if form_groups() {
        return;
    }
    let machine = Machine::in_cluster();
    let Run { outcome, warnings } = run(&machine, FOUR_MACHINES, &[TWO_DOMAINS]);
    assert_eq!((&*outcome, warnings.len()), ("[[0, 1, 2, 3], [4, 5, 6, 7]]", 0));
    // In each of two groups, each rank maps the two of its domain's other machine, and tries no more.
    assert_eq!(machine.trace("fabric import").len(), 2 * 8 * 2);
    let labelled = run(&machine, "0123 aabb", &[TWO_DOMAINS, ("EXPERTWAY_NODE", "rack"), ("TEST_MASKS", "")]);
    assert_eq!(labelled.outcome, "[[0, 1, 2, 3]]");
}

#[test]
fn only_a_node_that_spans_machines_uses_the_fabric() {
    if let Some(role) = role() {
        let uses = on_ranks(role.split_once(' ').unwrap(), config(), |_, _, group| group?.uses_fabric());
        return println!("outcome: {:?}", uses.into_iter().collect::<Result<Vec<_>>>().unwrap());
    }
    let outcome = run(&Machine::in_cluster(), "0145 abcc", &[TWO_DOMAINS]).outcome;
    assert_eq!(outcome, "[true, true, false, false]");
}

#[test]
fn without_a_fabric_each_machine_silently_forms_a_node() {
    if form_groups() {
        return;
    }
    let machine = Machine::in_cluster();
    for variables in [
        &[][..],
        &[TWO_DOMAINS, ("MOCK_NO_IMEX", "")],
        &[("MOCK_DOMAINS", "--------")],
        &[TWO_DOMAINS, ("NCCL_MNNVL_ENABLE", "0")],
    ] {
        let Run { outcome, warnings } = run(&machine, "0123 aabb", variables);
        assert_eq!((&*outcome, warnings.len()), ("[[0, 1], [2, 3]]", 0), "{variables:?}");
        assert_eq!(machine.trace("fabric import").len(), 0);
    }
}

#[test]
fn a_domain_whose_fabric_fails_falls_back_to_its_machines() {
    if form_groups() {
        return;
    }
    let machine = Machine::in_cluster();
    for (fault, reason) in [
        (("MOCK_MAPPING", "refused 3 0"), "rank 3 cannot share memory with rank 0: cuMemMap failed"),
        (("MOCK_MAPPING", "blank 1 2"), "rank 1 loads 0x0 from the window of rank 2"),
        (("MOCK_MAPPING", "deaf 3 0"), "the window of rank 0 holds 0x0 after a store by rank 3"),
        (("MOCK_NO_IMEX", "2"), "cuMemCreate failed with an unknown error (800)"),
    ] {
        let Run { outcome, warnings } = run(&machine, FOUR_MACHINES, &[TWO_DOMAINS, fault]);
        assert_eq!(outcome, "[[0, 1], [2, 3], [4, 5, 6, 7]]", "{fault:?}");
        assert!(warnings.len() == 1 && warnings[0].contains(reason), "{fault:?}: {warnings:?}");
    }
}

#[test]
fn a_domain_of_over_72_ranks_is_divided() {
    if role().is_none() {
        run(&Machine::in_cluster(), "ranks", &[TWO_DOMAINS]);
        return;
    }
    // A machine for each rank keeps the process's open files few.
    let machines: String = (b'0'..b'0' + 74).map(char::from).collect();
    let sizes = on_ranks((&"0".repeat(74), &machines), config_in_bytes(0, true), |_, _, group| group.unwrap().ranks());
    assert_eq!(sizes, [vec![72; 72], vec![2; 2]].concat());
}

#[test]
fn nccls_variables_get_defaults_only_across_nodes_and_only_if_unset() {
    if let Some(role) = role() {
        on_ranks(("01", &role), config(), |_, _, group| drop(group.unwrap()));
        return println!("outcome: {:?}", env::var("NCCL_GRAPH_REGISTER").ok());
    }
    let machine = Machine::in_cluster();
    assert_eq!(run(&machine, "aa", &[]).outcome, "None");
    for (variables, seen) in [
        (&[][..], "0 1"),
        (&[("NCCL_GRAPH_REGISTER", "1")], "1 1"),
        (&[("NCCL_LAUNCH_ORDER_IMPLICIT", "0")], "0 0"),
        (&[("NCCL_CONF_FILE", "site.conf")], "unset 1"),
    ] {
        fs::write(machine.path("site.conf"), "NCCL_GRAPH_REGISTER=1").unwrap();
        run(&machine, "ab", variables);
        assert_eq!(machine.trace("nccl start"), [seen; 2]);
    }
}

fn network_threads() -> usize {
    let names = fs::read_dir("/proc/self/task").unwrap().flatten().map(|task| fs::read(task.path().join("comm")));
    names.flatten().filter(|name| name.starts_with(b"expertway-net")).count()
}

#[test]
fn a_start_that_fails_or_is_interrupted_aborts_its_communicator() {
    if let Some(role) = role() {
        if role.starts_with("stuck") {
            set_interrupt(|| true);
        }
        let errors = on_ranks(("01", "ab"), config(), |_, _, group| group.unwrap_err().to_string());
        while network_threads() > 0 {
            thread::yield_now();
        }
        return println!("outcome: {}", errors[0]);
    }
    let machine = Machine::in_cluster();
    for (fault, error) in [
        ("stuck 0", "it was interrupted"),
        ("stuck 1", "it was interrupted"),
        ("broken 0", "could not connect the nodes: NCCL reports: the mock's peer has gone"),
        ("broken 1", "could not reach another node: NCCL reports: the mock's peer has gone"),
    ] {
        assert_eq!(run(&machine, fault, &[("MOCK_NCCL", fault)]).outcome, error);
        assert_eq!(machine.trace("nccl end"), ["abort"; 2], "{fault}");
    }
}

fn barrier(group: &ExpertGroup, device: &Device) -> Result<()> {
    // SAFETY: the options name no tensors.
    unsafe { deep_ep::Barrier::send(group, device, None, Default::default()) }?.receive(device)
}

#[test]
fn batches_wait_for_nccl_and_an_orderly_close_destroys_it() {
    if role().is_some() {
        on_ranks(("01", "ab"), config_in_bytes(0, false), |_, device, group| {
            (0..5).for_each(|_| barrier(group.as_ref().unwrap(), device).unwrap())
        });
        return;
    }
    let machine = Machine::in_cluster();
    run(&machine, "ranks", &[]);
    assert_eq!(machine.trace("nccl end"), ["destroy"; 2]);
}

#[test]
fn an_abort_releases_a_batch_that_is_stuck_without_overlapping_its_calls() {
    if role().is_some() {
        let errors = on_ranks(("01", "ab"), config_in_bytes(0, false), |_, device, group| {
            let group = group.unwrap();
            thread::scope(|scope| {
                let caller = scope.spawn(|| barrier(&group, device));
                while fs::read_to_string("trace").unwrap().matches("nccl stuck").count() < 2 {
                    thread::sleep(Duration::from_millis(5));
                }
                group.notify_failure("rank 9 has failed".into());
                caller.join().unwrap().unwrap_err().to_string()
            })
        });
        return assert_eq!(errors, ["rank 9 has failed"; 2]);
    }
    let machine = Machine::in_cluster();
    run(&machine, "ranks", &[("MOCK_NCCL", "stuck 2")]);
    assert_eq!(machine.trace("nccl end"), ["abort"; 2]);
}
