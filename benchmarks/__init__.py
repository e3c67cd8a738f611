"""One module a topic. `npu-strategy bench` runs each one's ``measure`` in a process of its own."""
