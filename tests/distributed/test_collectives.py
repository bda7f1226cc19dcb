"""What a rank sees when another is lost, and how it asks for NCCL."""

import os
from concurrent.futures import ThreadPoolExecutor
from datetime import timedelta
from unittest import mock

import pytest
import torch
from torch import distributed

from impala.distributed.collectives import Group
from impala.distributed.messages import Poll
from impala.errors import RunError
from tests.distributed.threads import connected_groups

WAITS = {"sum": lambda group: group.sum(torch.ones(3)), "receive": lambda group: group.receive(1)}


@pytest.mark.parametrize("wait", WAITS.values(), ids=WAITS)
def test_a_silent_rank_is_told_from_one_that_has_ended(wait):
    first, _silent = connected_groups(2, patience=0.7)
    with pytest.raises(RunError, match=r"has been silent for 0\.7 s"):
        wait(first)
    with pytest.raises(RunError, match="a learner has stopped answering"):
        first.tell_others(Poll())

    first, second = connected_groups(2)
    del second
    with pytest.raises(RunError, match="has ended, or cannot be reached"):
        wait(first)


def test_after_an_error_in_the_middle_of_an_update_no_more_commands_are_sent():
    first, second = connected_groups(2)
    with ThreadPoolExecutor() as threads:
        received = threads.submit(second.receive, 0)
        first.tell_others(Poll())
    assert received.result() == Poll()

    with pytest.raises(ZeroDivisionError), first.in_lockstep():
        raise ZeroDivisionError
    with pytest.raises(RunError, match="a learner has stopped answering"):
        first.tell_others(Poll())


def test_nccl_is_asked_for_through_torchs_public_function_with_waits_that_block_and_raise():
    """No GPU is needed: the stand-in checks the call against the real function's signature."""
    variables = {}
    start = mock.create_autospec(distributed.init_process_group)
    start.side_effect = lambda *args, **kwargs: variables.update(os.environ)

    with mock.patch.dict(os.environ), mock.patch.object(distributed, "init_process_group", start):
        Group(0, 1).connect(distributed.HashStore(), "127.0.0.1", torch.device("cuda"), patience=90)

    assert start.call_args.args == ("nccl",)
    assert start.call_args.kwargs["timeout"] == timedelta(seconds=90)
    assert start.call_args.kwargs["device_id"] == torch.device("cuda", 0)
    assert variables["TORCH_NCCL_BLOCKING_WAIT"] == "1"
    assert variables["NCCL_SOCKET_IFNAME"] == "lo"
