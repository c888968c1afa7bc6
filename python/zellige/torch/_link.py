"""The ring over a process group of torch.distributed."""

import contextlib
import weakref
from collections.abc import Callable, Iterator, Sequence
from typing import Any

import numpy as np
import torch
import torch.distributed as dist

from zellige import _arrays, _core, _ops
from zellige._ops import linear
from zellige._ring.link import Arrival, Body, Collective, Link
from zellige._ring.products import ROWS
from zellige._ring.schedule import Sends
from zellige.torch import _run
from zellige.torch._library import ORDINARY, TORCH, TORCH_DTYPES, refuse_tangent

_TAG = 0x7A6C  # keeps Gloo from matching these transfers with the caller's own
_CALL_BYTES = 1024  # of the text that describes a call

_connected: weakref.WeakSet[Any] = weakref.WeakSet()


class TorchLink(Link):
    xp = torch

    def __init__(self, name: str, group: Any) -> None:
        self.name = name
        if not (dist.is_available() and dist.is_initialized()):
            raise self.refusal("there is no process group; call torch.distributed.init_process_group first")
        if group is dist.GroupMember.NON_GROUP_MEMBER:
            raise self.refusal(f"rank {dist.get_rank()} is not in the group; only its members may make the call")
        if group is not None and not isinstance(group, dist.ProcessGroup):
            raise TypeError(f"[{name}] group must be a process group or None, but is {group!r}")
        self._group = dist.group.WORLD if group is None else group
        self._backends = dict(entry.split(":") for entry in dist.get_backend_config(self._group).split(","))
        self.size = self._group.size()

    @property
    def rank(self) -> int:
        return int(self._group.rank())

    def accept(self, arrays: dict[str, Any], **settings: Any) -> list[Any]:
        if torch._C._are_functorch_transforms_active():
            raise self.refusal("torch.func's transforms are not supported; use torch.autograd")
        for name, array in arrays.items():
            if type(array) not in ORDINARY:
                kind = type(array).__name__
                raise TypeError(f"[{self.name}] {name} must be a plain tensor with this rank's shard, but is a {kind}")
            refuse_tangent(array, f"[{self.name}] {name}")
        accepted = list(TORCH.autocast(*arrays.values()))
        self._device = accepted[0].device
        if any(array.device != self._device for array in accepted):
            raise self.refusal(", ".join(f"{name} is on {array.device}" for name, array in arrays.items()))
        # Gloo lists CUDA among its devices, but would take a GPU's address for the host's in a send.
        backend = self._backends.get(self._device.type)
        if backend is None or (backend == "gloo" and self._device.type != "cpu"):
            raise self.refusal(
                f"the group cannot send tensors on {self._device}, since its back ends are {self._backends}; "
                'make it with "cpu:gloo,cuda:nccl"'
            )
        described = [f"{name}={_describe(array)}" for name, array in zip(arrays, accepted, strict=True)]
        described += [f"{name}={value!r}" for name, value in settings.items()]
        self.call_text = f"{self.name}({', '.join(described)})"
        self.agree(self.call_text)
        if self._device.type != "cpu" and self._group not in _connected:
            self.gather(accepted[0].new_zeros(1))  # NCCL needs every rank in a group's first operation
            _connected.add(self._group)
        return accepted

    def agree(self, call: str) -> None:
        """A transfer of the wrong size would hang, abort, or leave part of its buffer unwritten."""
        calls = self._pooled(np.frombuffer(call.encode()[:_CALL_BYTES].ljust(_CALL_BYTES), np.uint8)[None])
        for other in np.flatnonzero((calls != calls[0]).any(axis=1))[:1]:
            first, second = (calls[rank].tobytes().decode(errors="replace").strip() for rank in (0, other))
            raise self.refusal(f"all ranks must make the same call, but rank 0 has {first} and rank {other} {second}")

    def call(self, collective: Collective, *operands: Any) -> list[Any]:
        wanted = [x is not None and x.requires_grad and torch.is_grad_enabled() for x in operands]
        with self.unnarrowed():
            if any(wanted):
                return list(_Node.apply(self, collective, wanted, *operands))
            return collective.forward(self, operands, wanted)[0]

    def unnarrowed(self) -> contextlib.AbstractContextManager[Any]:
        """Autocast has had its say on the inputs, and must not narrow what is made of them."""
        is_on = torch._C._is_any_autocast_enabled()
        return torch.autocast(self._device.type, enabled=False) if is_on else contextlib.nullcontext()

    @contextlib.contextmanager
    def _talking(self) -> Iterator[None]:
        try:
            yield
        except RuntimeError as error:
            raise dist.DistBackendError(
                f"[{self.name}] rank {self.rank} of {self.size} lost touch with its group: another rank has died, has "
                f"raised an error, or has not made this call within the group's timeout. The back end says: {error}"
            ) from error

    def start(self, arrays: Sequence[Any] | None, sends: Sends, like: Sequence[Any]) -> Arrival:
        transfers, arriving = [], None
        for sender, receiver in sends:
            if receiver == self.rank:
                arriving = [self.empty(_ops.type_of(x, "an array")) for x in like]
                transfers += [(dist.irecv, x, sender) for x in arriving]
            if sender == self.rank:
                assert arrays is not None
                transfers += [(dist.isend, x.detach().contiguous(), receiver) for x in arrays]
        operations = [
            dist.P2POp(kind, x, group=self._group, tag=_TAG, group_peer=peer)
            for kind, x, peer in transfers
            if x.numel()
        ]
        with self._talking():
            requests = dist.batch_isend_irecv(operations) if operations else []

        def finish(results: Any) -> tuple[Sequence[Any] | None, Any]:
            with self._talking():
                for request in requests:
                    request.wait()
            operations.clear()  # they have kept the buffers alive
            return arriving, results

        return finish

    def _stacked(self, array: Any) -> Any:
        """Sent as bytes, since the back ends know only some dtypes."""
        own = array.detach().contiguous().view(torch.uint8)
        stacked = own.new_empty(self.size, *own.shape)
        with self._talking():
            dist.all_gather(list(stacked), own, self._group)
        return stacked.view(array.dtype)

    def _pooled(self, rows: np.ndarray) -> np.ndarray:
        if self.size == 1:
            return rows
        # On the host if the group allows it, so that the host need not wait for the GPU.
        stacked = self._stacked(torch.tensor(rows, device="cpu" if "cpu" in self._backends else self._device))
        return np.concatenate(stacked.cpu().numpy())

    def gather(self, array: Any) -> Any:
        return torch.cat(list(self._stacked(array.to(self._device))), -1)

    def pool(self, find: Callable[[Sequence[int]], np.ndarray]) -> np.ndarray:
        return self._pooled(find([self.rank]))

    def when(self, flags: Sequence[bool], change: Callable[[Any], Any], state: Any) -> Any:
        return change(state) if flags[self.rank] else state

    def own(self, rows: np.ndarray) -> Any:
        return self.constant(rows[self.rank])

    def constant(self, values: np.ndarray) -> Any:
        return torch.tensor(values, device="cpu").to(self._device, non_blocking=True)

    def empty(self, kind: _ops.Type) -> Any:
        array = torch.empty(kind.shape, dtype=TORCH_DTYPES[kind.dtype], device=self._device)
        _core.ask_for_huge_pages(self.view(array, "an array"))
        return array

    def take(self, array: Any, axis: int, part: int) -> Any:
        size = array.shape[axis] // self.size
        return array.narrow(axis, part * size, size)

    def put(self, array: Any, axis: int, part: int, values: Any) -> Any:
        self.take(array, axis, part).copy_(values)
        return array

    def put_product(self, array: Any, part: int, a: Any, b: Any) -> Any:
        _run.run(linear.matmul_op(None), [self.take(array, ROWS, part)], [a, b, None], [0, 1])
        return array

    def permute(self, array: Any, order: Sequence[int]) -> Any:
        return array.permute(order)

    def view(self, array: Any, what: str) -> _core.Array:
        return TORCH.view_primal(array, what)

    def stream(self) -> _core.Stream:
        return _ops.HOST if self._device.type == "cpu" else _core.torch_stream(self._device.index)

    def launcher(
        self, body: Body, results: Sequence[_ops.Type], captured: Sequence[Any], views: Sequence[_core.Array]
    ) -> Callable[..., list[Any]]:
        def launch(*inputs: Any) -> list[Any]:
            outputs = [self.empty(kind) for kind in results]
            written, read = ([self.view(x, f"[{self.name}] an array") for x in xs] for xs in (outputs, inputs))
            _core.with_tf32(_arrays.allows_tf32(outputs[0]), body, written, read, self.stream())
            return outputs

        return launch


def _describe(array: Any) -> str:
    gradient = " with a gradient" if array.requires_grad and torch.is_grad_enabled() else ""
    return f"{array.device.type} {str(array.dtype).removeprefix('torch.')}{list(array.shape)}{gradient}"


class _Node(torch.autograd.Function):  # type: ignore[misc]
    @staticmethod
    def forward(ctx: Any, link: TorchLink, collective: Collective, wanted: Sequence[bool], *operands: Any) -> Any:
        results, kept = collective.forward(link, operands, wanted)
        ctx.link, ctx.collective, ctx.wanted = link, collective, wanted
        ctx.first = _ops.type_of(results[0], "a result")
        ctx.kinds = [x if x is None else (x.device, x.dtype) for x in operands]
        ctx.set_materialize_grads(False)
        ctx.save_for_backward(*kept)
        return tuple(results)

    @staticmethod
    @torch.autograd.function.once_differentiable  # type: ignore[untyped-decorator]
    def backward(ctx: Any, first: Any, *others: Any) -> Any:
        link, kept = ctx.link, ctx.saved_tensors  # a checkpoint runs its forward pass here
        link.agree(f"the backward pass of {link.call_text}")
        first = link.empty(ctx.first).zero_() if first is None else first
        # The gradient of a sum has strides of 0, which would cost a compile and the fast loads.
        given = [x if x is None or x.stride(-1) == 1 else x.contiguous() for x in (first, *others)]
        with link.unnarrowed():
            gradients = ctx.collective.backward(link, kept, given, ctx.wanted)
        pairs = zip(gradients, ctx.kinds, ctx.wanted, strict=True)
        return None, None, None, *(x.to(*kind) if wanted and x is not None else None for x, kind, wanted in pairs)
