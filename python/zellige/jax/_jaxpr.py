"""Turns a mask or score function that is written with `jnp` and `lax` into the core's scalar arithmetic.

JAX traces it on scalars. What does not depend on them is left to JAX, outside the kernel, so any primitive may prepare
a table and its gradient is JAX's. The rest is rewritten one equation at a time.
"""

import contextlib
import math
from collections.abc import Callable, Sequence
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax.extend.core import Literal

from zellige import _core, _dtypes
from zellige._scalar import capturing, faults, front, spellings, terms, unknowns
from zellige._scalar.evaluation import apply
from zellige._scalar.faults import UnsupportedPrimitive
from zellige._scalar.promotion import JAX
from zellige._scalar.unknowns import Traced
from zellige.jax import _elementwise, _indexing, _modes, _suspects, _tables, _widths
from zellige.jax._indexing import Lazy, at
from zellige.jax._library import is_traced
from zellige.jax._primitives import vary_alike
from zellige.jax._suspects import Suspect, plain
from zellige.jax._widths import Widths

_LIBRARY_FOLDERS = (_modes.JAX_FOLDER, faults.PACKAGE)

_IDENTITIES = ("copy", "device_put", "name", "pvary", "reshard", "sharding_constraint")
_CALLS = ("jit", "closed_call", "checkpoint", "remat2")
_CUSTOM_DERIVATIVES = ("custom_jvp_call", "custom_vjp_call")

# What jnp does to a divisor or an index. XLA would take milliseconds to compile each.
_FOLDS: dict[str, Callable[..., Any]] = {
    "add": np.add,
    "convert_element_type": lambda x: x,
    "eq": np.equal,
    "lt": np.less,
    "mul": np.multiply,
    "ne": np.not_equal,
    "neg": np.negative,
    "select_n": lambda which, *cases: np.choose(which.astype(int), cases, mode="clip"),
    "sign": np.sign,
    "sub": np.subtract,
}


def as_tile(position: Any) -> Any:
    """A position as an array of rank 2, for a function that insists on one."""
    return np.atleast_2d(position) if isinstance(position, np.ndarray | np.generic) else jnp.reshape(position, (1, 1))


def _is_float(dtype: Any) -> bool:
    return bool(jnp.issubdtype(dtype, jnp.floating))


def _cast(value: Any, dtype: Any) -> Any:
    if _dtypes.code_of(dtype) is None:
        raise UnsupportedPrimitive(f"it gives {dtype}, which zellige cannot compute in")
    return unknowns.promoted(value, dtype)


def _only_if(is_taken: Any, x: Any) -> Any:
    """Every branch of a `cond` is computed, but a NaN slope in one that is not taken must not reach x."""
    if not isinstance(x, Traced) or "float" not in unknowns.dtype_of(x).name:
        return x
    return apply("where", is_taken, x, apply("zeros_like", x))


def _known(value: Any, aval: Any, widths: Widths) -> Any:
    """A constant as a NumPy array, unless it should be an operand of the call."""
    is_users = not widths.is_widened or is_traced(value) or widths.in_jax(aval.dtype) == aval.dtype
    if isinstance(value, jax.Array) and is_users and (aval.size != 1 or not capturing.is_known_integer(value)):
        return value
    with np.errstate(over="ignore"):
        return np.asarray(value, widths.in_kernel(aval.dtype))


def _as_dtype(value: Any, dtype: Any) -> Any:
    return value if getattr(value, "dtype", dtype) == dtype else value.astype(dtype)


def _bind(equation: Any, operands: list[Any], narrow: Callable[[Any], Any] | None) -> list[Any]:
    """In the dtypes that `narrow` gives for the equation's own."""
    params = equation.params
    is_opaque = narrow is not None and bool("_prim" in params or _widths.inner_jaxprs(equation))
    if narrow and not is_opaque:
        params = {key: narrow(value) if isinstance(value, np.dtype) else value for key, value in params.items()}
    with jax.enable_x64() if is_opaque else contextlib.nullcontext():
        if narrow:
            dtypes = [var.aval.dtype if is_opaque else narrow(var.aval.dtype) for var in equation.invars]
            operands = list(map(_as_dtype, operands, dtypes))
        results = equation.primitive.bind(*operands, **equation.primitive.get_bind_params(params))
        results = results if equation.primitive.multiple_results else [results]
        return [_as_dtype(x, narrow(x.dtype)) for x in results] if narrow else list(results)


def _compute(equation: Any, operands: list[Any], widths: Widths) -> list[Any]:
    """Leaves the equation to NumPy or JAX."""
    name, result = equation.primitive.name, equation.outvars[0].aval if equation.outvars else None
    on_host = not equation.effects and all(isinstance(operand, np.ndarray) for operand in operands)
    if on_host and result is not None and _dtypes.code_of(result.dtype) is not None:
        if name in ("broadcast_in_dim", "reshape", "squeeze") and result.size == 1:
            return [operands[0].reshape(result.shape)]
        if name in _FOLDS and (_is_float(result.dtype) or not _is_float(operands[-1].dtype)):
            with np.errstate(all="ignore"):
                return [np.asarray(_FOLDS[name](*operands)).astype(widths.in_kernel(result.dtype), copy=False)]
    if not on_host or jax.sharding.get_abstract_mesh().manual_axes:  # shard_map computes nothing early
        if widths.is_widened:
            operands = [_as_dtype(x, widths.in_jax(x.dtype)) for x in operands]
        return _bind(equation, vary_alike(operands), widths.in_jax if widths.is_widened else None)
    with jax.ensure_compile_time_eval(), jax.enable_x64() if widths.is_widened else contextlib.nullcontext():
        results = _bind(equation, operands, widths.in_kernel if widths.narrows_floats else None)
    return [np.asarray(x) if _dtypes.code_of(x.dtype) is not None and not is_traced(x) else x for x in results]


def _name(equation: Any) -> str:
    # In newer JAX, one primitive carries many of jnp's functions, each as an object.
    return type(equation.params["_prim"]).__name__ if "_prim" in equation.params else str(equation.primitive.name)


def _function_of(callee: Any) -> tuple[str, bool]:
    """Its name, and whether it is one of JAX's own."""
    function, _, source = getattr(callee, "jaxpr", callee).debug_info.func_src_info.partition(" at ")
    return function.lstrip("_"), source.startswith(_modes.JAX_FOLDER)


def _is_elementwise(equation: Any) -> bool:
    if equation.primitive.name not in _CUSTOM_DERIVATIVES:
        return equation.primitive.name in _elementwise.RULES
    function, is_jaxs = _function_of(equation.params["call_jaxpr"])
    return is_jaxs and function in _elementwise.CUSTOM_RULES


def _user_line(equation: Any) -> faults.Line | None:
    frames = equation.source_info.traceback.frames if equation.source_info.traceback else ()
    lines = (faults.Line(frame.file_name, frame.line_num) for frame in frames)
    return next((line for line in lines if not line.file.startswith(_LIBRARY_FOLDERS)), None)


def _lazy(x: Any) -> Any:
    return x.lazy() if isinstance(x, Suspect) else x


def _read_table(table: Any, indices: Sequence[Any]) -> _indexing.Element:
    if not isinstance(table, Suspect):
        return _indexing.read_table(table, indices)
    whole = Suspect(table.value, {size: jnp.broadcast_to(x, table.value.shape) for size, x in table.strays.items()})
    return lambda index: whole.checked(lambda x: _indexing.read_table(x, indices)(index))


class _Importer:
    def __init__(self, differentiable: bool, widths: Widths) -> None:
        self._widths = widths
        self._differentiable = differentiable
        self._depth = 0
        self._is_taken: Any = True  # whether JAX would run the branch that is being imported

    def run(self, jaxpr: Any, consts: Sequence[Any], arguments: Sequence[Any]) -> list[Any]:
        values = {var: _known(x, var.aval, self._widths) for var, x in zip(jaxpr.constvars, consts, strict=True)}
        values.update(zip(jaxpr.invars, arguments, strict=True))

        def read(atom: Any) -> Any:
            return _known(atom.val, atom.aval, self._widths) if isinstance(atom, Literal) else values[atom]

        for equation in jaxpr.eqns:
            try:
                results = self._equation(equation, [read(atom) for atom in equation.invars])
            except UnsupportedPrimitive as error:
                error.primitive = error.primitive or _name(equation)
                # The outermost equation wins: JAX caches the inner ones, with the line that first led to them.
                error.line = _user_line(equation) or error.line
                raise
            values.update(zip(equation.outvars, results, strict=True))
        return [read(atom) for atom in jaxpr.outvars]

    def _inline(self, callee: Any, operands: list[Any]) -> list[Any]:
        self._depth += 1
        results = self.run(getattr(callee, "jaxpr", callee), getattr(callee, "consts", ()), operands)
        self._depth -= 1
        return results

    def _branch(self, is_chosen: Any, callee: Any, operands: list[Any]) -> list[Any]:
        outer = self._is_taken
        self._is_taken = outer & is_chosen
        results = self._inline(callee, operands)
        self._is_taken = outer
        return [*map(_lazy, results)]

    def _results(self, equation: Any) -> list[Any]:
        return [jax.ShapeDtypeStruct(x.aval.shape, self._widths.in_kernel(x.aval.dtype)) for x in equation.outvars]

    def _with_own_slopes(self, equation: Any, operands: list[Any]) -> list[Any]:
        """A JVP rule is linear in its tangents. So if the operands are passed as those, its result has their slopes."""
        moving = [n for n, x in enumerate(operands) if _is_float(x.dtype)]

        def with_tangents(primals: list[Any], tangents: list[Any]) -> Any:
            def call(*floats: Any) -> list[Any]:
                given = dict(zip(moving, floats, strict=True))
                return _bind(equation, [given.get(n, x) for n, x in enumerate(primals)], None)

            values, slopes = jax.jvp(call, [primals[n] for n in moving], tangents)
            return values, [slope if _is_float(x.dtype) else x for x, slope in zip(values, slopes, strict=True)]

        avals = [x.aval for x in equation.invars]
        with jax.enable_x64() if self._widths.is_widened else contextlib.nullcontext():
            rule = jax.make_jaxpr(with_tangents)(avals, [avals[n] for n in moving])
        held = [self._elementwise("stop_gradient", x, [x], {}) if n in moving else x for n, x in enumerate(operands)]
        tangents = [self._elementwise("convert_element_type", operands[n], [operands[n]], {}) for n in moving]
        results = [*map(_lazy, _Importer(False, self._widths).run(rule.jaxpr, rule.consts, [*held, *tangents]))]
        pairs = zip(self._results(equation), results, results[len(equation.outvars) :], strict=False)
        return [self._elementwise("with_slope_of", aval, [value, tangent], {}) for aval, value, tangent in pairs]

    def _equation(self, equation: Any, operands: list[Any]) -> list[Any]:
        name, params = equation.primitive.name, equation.params
        if name in _IDENTITIES:
            return operands
        if name in _CALLS:
            is_on_bits = params.get("name") in _elementwise.ON_BITS and _function_of(params["jaxpr"])[1]
            if is_on_bits and any(isinstance(x, Lazy) for x in operands) and _is_float(operands[0].dtype):
                return [self._elementwise(params["name"], self._results(equation)[0], [*map(_lazy, operands)], {})]
            return self._inline(params.get("jaxpr") or params["call_jaxpr"], operands)
        is_read = equation.primitive is _tables.read_p
        if not any(isinstance(operand, Lazy) for operand in operands):
            values = [*map(plain, operands)]
            if is_read and equation.outvars[0].aval.size != 1 and not any(isinstance(x, Suspect) for x in operands):
                table, indices = (params["table"](), values) if params["table"] else (values[-1], values[:-1])
                return [_suspects.follow_read(table, indices, _tables.read_in_jax(*values, **params))]
            is_beyond_jax = name in _elementwise.RULES and any(map(self._widths.would_wrap, values))
            if not is_read and not (is_beyond_jax and any(isinstance(x, jax.Array) for x in values)):
                results = _compute(equation, values, self._widths)
                return _suspects.follow(equation, operands, results, _is_elementwise(equation))

        last, operands = operands[-1], [*map(_lazy, operands)]
        avals = self._results(equation)
        has_gradient = self._differentiable and any(_is_float(aval.dtype) for aval in avals)
        if is_read:
            table, indices = (params["table"](), operands) if params["table"] else (last, operands[:-1])
            return [Lazy(avals[0].shape, avals[0].dtype, _read_table(table, indices))]
        if name == "stop_gradient" and not has_gradient:
            return operands
        if name in _CUSTOM_DERIVATIVES:
            function, is_jaxs = _function_of(params["call_jaxpr"])
            if has_gradient and is_jaxs and function in _elementwise.CUSTOM_RULES:
                return [self._elementwise(function, avals[0], operands, {})]
            if has_gradient and is_jaxs and name == "custom_jvp_call":
                return self._with_own_slopes(equation, operands)
            if has_gradient:
                raise UnsupportedPrimitive(f"`{function}` has a derivative of its own, which zellige would not follow")
            return self._inline(params["call_jaxpr"], operands)
        if name == "cond":
            which = at(operands[0], ())
            branches = [self._branch(which == n, branch, operands[1:]) for n, branch in enumerate(params["branches"])]
            cases = zip(avals, zip(*branches, strict=True), strict=True)
            return [self._elementwise("select_n", aval, [operands[0], *values], {}) for aval, values in cases]
        if name in _elementwise.RULES:
            return [self._elementwise(name, avals[0], operands, params)]
        if name in _indexing.PARTS:
            return [Lazy(x.shape, x.dtype, _indexing.PARTS[name](n, *operands, **params)) for n, x in enumerate(avals)]
        if name not in _indexing.RULES:
            raise UnsupportedPrimitive("compute that part beforehand, and index the result")
        if name in ("dynamic_slice", "gather"):
            params = params | {"is_subscript": _modes.is_subscript(equation)}
        element = _indexing.RULES[name](avals[0].shape, *operands, **params)

        def typed(index: _indexing.Index) -> Any:
            return _cast(value, avals[0].dtype) if isinstance(value := element(index), Traced) else value

        return [Lazy(avals[0].shape, avals[0].dtype, typed)]

    def _elementwise(self, name: str, aval: Any, operands: list[Any], params: Any) -> Lazy:
        options = {key: params[key] for key in _elementwise.PARAMETERS.get(name, ())}
        rule, dtype = _elementwise.ALL_RULES[name], operands[0].dtype
        # Inside jnp's `%` and `//`, a zero that is compiled in lets the optimiser drop the case of negative positions.
        fixes_zeros = self._depth > 0 and name in ("lt", "ne") and dtype.kind == "i"
        is_taken = self._is_taken if self._differentiable and _is_float(aval.dtype) else True

        def element(index: _indexing.Index) -> Any:
            scalars = [at(operand, index) for operand in operands]
            if is_taken is not True:
                scalars = [_only_if(is_taken, x) for x in scalars]
            if params.get("out_dtype") is not None:  # a product that is wider than its factors
                scalars = [_cast(x, aval.dtype) for x in scalars]
            if fixes_zeros:
                scalars = [x if isinstance(x, Traced) or x else _cast(0, dtype) for x in scalars]
            # By themselves, numbers would be taken for int64 or float32.
            if not any(isinstance(x, Traced) for x in scalars):
                scalars[0] = _cast(scalars[0], dtype)
            if name == "select_n" and aval.dtype == np.float64:
                scalars[1:] = [x if isinstance(x, Traced) else unknowns.typed(x, aval.dtype) for x in scalars[1:]]
            return _cast(rule(dtype, *scalars, **options), aval.dtype)

        return Lazy(aval.shape, aval.dtype, element)


def evaluate(jaxpr: Any, consts: Sequence[Any], *arguments: Traced, widths: Widths | None = None) -> Any:
    """Inlines a jaxpr into the mask or score being traced. Its arguments and result may have any shape of size 1."""
    results = [var.aval for var in jaxpr.outvars]
    if len(results) != 1 or math.prod(results[0].shape) != 1:
        found = ", ".join(result.str_short() for result in results) or "nothing"
        raise _core.CompileError(f"it must return one value for each position, but returns {found}")

    def parameter(aval: Any, argument: Traced) -> Lazy:
        return Lazy(aval.shape, aval.dtype, lambda index: _cast(argument, aval.dtype))

    with terms.current.get().written_in(JAX):
        parameters = [parameter(var.aval, argument) for var, argument in zip(jaxpr.invars, arguments, strict=True)]
        (result,) = _Importer(_is_float(results[0].dtype), widths or Widths()).run(jaxpr, consts, parameters)
        return at(_lazy(result), [0] * len(plain(result).shape))


def imported(function: Callable[..., Any], dtypes: Sequence[type]) -> Callable[..., Any]:
    """The same function over traced scalars."""
    try:
        closed, widths = _widths.make_jaxpr(function, dtypes)
    except jax.errors.TracerBoolConversionError as error:
        raise _core.CompileError(spellings.NEEDS_A_BOOL).with_traceback(error.__traceback__) from None
    except jax.errors.TracerArrayConversionError as error:
        raise faults.Untraceable(front.NEEDS_AN_ARRAY).with_traceback(error.__traceback__) from None

    def over_scalars(*arguments: Traced) -> Any:
        try:
            return evaluate(closed.jaxpr, closed.consts, *arguments, widths=widths)
        except UnsupportedPrimitive as error:
            error.allows_x64 = widths.is_widened
            raise

    return over_scalars
