"""Checks of calls on device tensors. Every rank runs them, on the mock device or on a GPU.

They need no pytest, so that tests/gpu/check_gpu.py can run them wherever torch is installed.
"""

from device_checks import failures, memory, messages, results, streams

RESULT_CHECKS = (
    results.check_collectives_equal_those_on_the_cpu,
    results.check_ranks_may_have_cpu_tensors,
    results.check_groups_may_run_in_opposite_orders,
)
HAZARD_CHECKS = (
    results.check_special_tensors,
    streams.check_calls_follow_stream_order,
    streams.check_small_asynchronous_calls_may_change_threads,
    streams.check_callbacks_may_issue_collectives,
    streams.check_futures_carry_their_devices,
    streams.check_tensors_may_be_freed_while_pending,
    streams.check_barrier_waits_for_the_current_stream,
    failures.check_a_stuck_stream_blocks_no_timeout_and_no_other_group,
    failures.check_errors_name_their_cause,
    failures.check_graph_capture_is_rejected,
    messages.check_messages,
    messages.check_sliced_messages,
    messages.check_a_failed_message_releases_its_rings,
    memory.check_unusable_shared_memory_falls_back,
    memory.check_unusable_ipc_falls_back,
    streams.check_no_other_device_is_used,
)
TRAINING_CHECKS = (results.check_ddp_equals_one_process, results.check_fsdp2_equals_one_process)
