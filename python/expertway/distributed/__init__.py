"""Expert parallelism: the group, its dispatch and combine, and experts under DDP and FSDP."""
