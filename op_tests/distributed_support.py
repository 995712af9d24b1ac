"""Ranks for the tests of aiter_lite.distributed: processes that meet through a file, and talk over loopback."""

import contextlib
import datetime
import io
import os
import traceback
import warnings
from typing import NamedTuple
from unittest import mock

import torch
import torch.distributed as dist
from forked import CONTEXT
from support import INF, random_bits
from vocab_support import assert_identical

import aiter_lite
import aiter_lite.distributed

PATIENCE = 600  # seconds: Inductor may take a rank three minutes, while other tests share its core
LOOPBACK = {"GLOO_SOCKET_IFNAME": "lo", "NCCL_SOCKET_IFNAME": "lo", "NCCL_IB_DISABLE": "1", "NCCL_RAS_ENABLE": "0"}


class Ranks:
    """They serve many tests, since starting them takes longer than most tests do."""

    def __init__(self, size, backend, store):
        self.size, self.pipes, self.processes = size, [], []
        for rank in range(size):
            ours, theirs = CONTEXT.Pipe()
            arguments = theirs, backend, str(store), rank, size, os.environ | LOOPBACK
            process = CONTEXT.Process(target=_serve, args=arguments, daemon=True)
            process.start()
            theirs.close()
            self.pipes.append(ours)
            self.processes.append(process)

    def __enter__(self):
        self.threads = torch.get_num_threads()
        torch.set_num_threads(1)  # our idle threads would spin on the cores that the ranks need
        return self

    def __exit__(self, *_):
        torch.set_num_threads(self.threads)
        for process in self.processes:
            process.kill()
            process.join()

    def each(self, function, arguments, **options):
        """Calls function(that rank's argument, **options) on every rank at once, and returns the results."""
        for pipe, argument in zip(self.pipes, arguments, strict=True):
            pipe.send_bytes(packed((function, argument, options)))  # `send` would share the tensors' memory
        replies = [unpacked(pipe.recv_bytes()) if pipe.poll(PATIENCE) else (None, "hung") for pipe in self.pipes]
        failures = [f"rank {rank}: {failure}" for rank, (_, failure) in enumerate(replies) if failure]
        assert not failures, "\n".join(failures)
        return [result for result, _ in replies]

    def sample(self, shards, function=None, **options):
        """The result that all ranks must share, from one collective."""
        first, *others = self.each(function or observed, shards, **options)
        for call in (first, *others):
            assert call.error is None
            assert (call.collectives, call.bytes_sent) == (1, first.bytes_sent)
            assert_identical(call.result, first.result)
        return first

    def check(self, logits, sizes, padding=0, **options):
        """Splits the logits, and compares the ranks' result with that of the whole rows."""
        call = self.sample(split(logits, sizes, padding), shard_sizes=sizes, **options)
        assert_as_unsharded(call.result, logits, **options)
        return call


def _serve(pipe, backend, store, rank, size, environment):
    os.environ.clear()  # the fork server has the variables of whichever test started it
    os.environ.update(environment)
    torch.set_num_threads(1)
    timeout = datetime.timedelta(seconds=PATIENCE)
    dist.init_process_group(backend, store=dist.FileStore(store, size), rank=rank, world_size=size, timeout=timeout)
    with contextlib.suppress(EOFError):
        while True:
            function, argument, options = unpacked(pipe.recv_bytes())
            try:
                reply = function(argument, **options), None
            except Exception:
                reply = None, traceback.format_exc()
            pipe.send_bytes(packed(reply))


def packed(value):
    """Plain pickle cannot load an unsigned tensor."""
    torch.save(value, file := io.BytesIO())
    return file.getvalue()


def unpacked(data):
    return torch.load(io.BytesIO(data), weights_only=False)


class Call(NamedTuple):
    result: tuple[torch.Tensor, torch.Tensor] | None
    error: Exception | None
    collectives: int  # of any kind, as the group counts them
    bytes_sent: int


def observed(shard, **options):
    """One rank's call."""
    name = "all_gather_single" if hasattr(dist, "all_gather_single") else "all_gather_into_tensor"
    group = options["group"] if isinstance(options.get("group"), dist.ProcessGroup) else dist.group.WORLD
    before, result, error = group._get_sequence_number_for_group(), None, None
    with mock.patch.object(dist, name, wraps=getattr(dist, name)) as all_gather, warnings.catch_warnings():
        warnings.filterwarnings("error", ".*all_gather.*")
        try:
            result = aiter_lite.distributed.sample(shard, **options)
        except (TypeError, ValueError) as refusal:
            error = refusal
    sent = sum(call.args[1].nbytes for call in all_gather.call_args_list)
    return Call(result, error, group._get_sequence_number_for_group() - before, sent)


def split(logits, sizes, padding=0):
    """Shards of these sizes plus `padding`. What is not a token holds any bits, and every other column +inf."""
    shards, start = [], 0
    for size in sizes:
        shard = random_bits(*logits.shape[:-1], size + padding + 1, dtype=logits.dtype, device=logits.device)
        shard[..., ::2] = INF
        tokens = logits[..., start : start + size]
        shard[..., : tokens.shape[-1]] = tokens
        shards.append(shard[..., :-1].contiguous())
        start += size
    return shards


def assert_as_unsharded(result, logits, vocab_size=None, max_top_k=None, **options):
    if max_top_k and torch.is_tensor(top_k := options.get("top_k")):
        options["top_k"] = top_k.long().where(top_k >= 1, max_top_k).clamp(max=max_top_k)
    tokens, logprobs = aiter_lite.sample(logits, **options)
    assert [(part.shape, part.dtype, part.device) for part in result] == [
        (part.shape, part.dtype, part.device) for part in (tokens, logprobs)
    ]
    assert torch.equal(result[0], tokens)
    if options.get("raw_logprobs"):
        drawn = logprobs != -INF  # a row may also fail by its slot or its edits
        assert_raw_logprobs(logits.masked_fill(~drawn[..., None], -INF), *result)
    else:
        assert_identical(result, (tokens, logprobs))


def assert_raw_logprobs(logits, tokens, logprobs):
    """Against float64, to the accuracy that docs/sampling.md gives. Only a row without a token gives -inf."""
    scores = logits.float().nan_to_num(-INF, None, -INF).double().reshape(-1, logits.shape[-1])
    expected = scores.log_softmax(1).gather(1, tokens.reshape(-1, 1)).flatten()
    expected = expected.clamp(min=torch.finfo(torch.float32).min).nan_to_num(-INF)
    rounding = logits.shape[-1] * 2.0**-39
    torch.testing.assert_close(logprobs.flatten().double(), expected, rtol=2e-6, atol=2e-6 + rounding)
    assert (logprobs <= 0).all()
