"""`Matrix`: a lazy matrix whose rows are those of a table."""

from __future__ import annotations

from collections.abc import Callable, Mapping
from dataclasses import dataclass, field, replace
from typing import TYPE_CHECKING, Any

import numpy as np
import scipy.sparse
from pyflink.table import Table

from flink_gpu.checks import check_choice, check_count, check_stopping
from flink_gpu.compute.linalg import expression, models, optimizer, tasks
from flink_gpu.compute.linalg.expression import MatrixSource, Node, Shape
from flink_gpu.compute.linalg.inputs import real_array
from flink_gpu.errors import UsageError
from flink_gpu.linalg.operands import Operand
from flink_gpu.operators import algorithms
from flink_gpu.operators.flow import FileInput, FlowTable, flow_of, manifest_of, schema_of_table
from flink_gpu.operators.gang import GangResult
from flink_gpu.operators.persistence import unpersist
from flink_gpu.storage.paths import Location, locate

if TYPE_CHECKING:
    from flink_gpu.compute.linalg.jobs import MatrixJob


def _operator(symbol: str, reflected: bool = False) -> Callable[[Matrix, Any], Matrix]:
    return lambda matrix, other: matrix._elementwise(symbol, other, reflected)


class Matrix:
    """A dense or sparse matrix of float32 or float64, spread over the workers by rows.

    Operators build an expression and run nothing. The methods that take `workers=` and `device=` each run
    it as one Flink job. Rows stand in ascending order of their index, and two matrices meet by that index,
    however their tables are partitioned.

    A sum over rows or columns, or a product with a 1-D array, is a *vector*: it is repeated along the axis
    that it came from when combined with a matrix, and `to_numpy` gives it one dimension.
    """

    # Makes `array @ matrix` come here, where NumPy would treat the matrix as an object.
    __array_ufunc__ = None

    def __init__(self, node: Node, tables: Mapping[str, Operand], vector_axis: int | None = None) -> None:
        """Use `from_rows`, `from_sparse_rows` or `from_entries`."""
        self._node, self._operands, self._vector_axis = node, tables, vector_axis

    @staticmethod
    def from_rows(table: Table, vector: str = "vector", index: str | None = "id") -> Matrix:
        """A dense matrix with a row for each of the table's.

        Args:
            index: A column of unique integers or strings. None numbers the rows in the table's order.
        """
        return _of_table(table, "rows", (vector,), index, (_row_count(table), None))

    @staticmethod
    def from_sparse_rows(
        table: Table,
        indices: str = "indices",
        entries: str = "entries",
        index: str | None = "id",
        *,
        columns: int | None = None,
    ) -> Matrix:
        """A sparse matrix whose rows each have an array of column numbers, from 0, and an array of values.

        Unset, `columns` is one more than the largest number. Repeated numbers in a row add up.
        """
        shape = (_row_count(table), None if columns is None else check_count(columns, "columns"))
        return _of_table(table, "sparse rows", (indices, entries), index, shape)

    @staticmethod
    def from_entries(
        table: Table,
        row: str = "row_index",
        column: str = "column_index",
        entry: str = "entry",
        *,
        shape: tuple[int, int] | None = None,
    ) -> Matrix:
        """A sparse matrix from a table of its entries. Rows and columns count from 0, and repeats add up.

        Unset, `shape` just fits the entries, or is the file's for a table from `read_matrix_market`.
        """
        size: Shape = (None, None)
        if shape is not None:
            if not isinstance(shape, tuple | list) or len(shape) != 2:
                raise UsageError(f"shape must be (rows, columns), not {shape!r}.")
            size = (check_count(shape[0], "shape[0]"), check_count(shape[1], "shape[1]"))
        elif isinstance(table, FlowTable) and (row, column) == ("row_index", "column_index"):
            flow = flow_of(table)
            if isinstance(flow.source, FileInput) and not flow.stages:
                size = getattr(flow.source.scan, "shape", size)
        return _of_table(table, "entries", (row, column, entry), None, size)

    @property
    def dtype(self) -> np.dtype:
        return np.dtype(self._node.dtype)

    @property
    def is_sparse(self) -> bool:
        return self._node.sparse

    @property
    def shape(self) -> tuple[int, ...]:
        """The shape that `to_numpy` gives. Where only the data can tell, this runs a job."""
        shape: Any = self._bound().shape
        if None in shape:
            shape = self._run("shape", lambda job: job.shape(), workers=None, device=None).values[0]
        return shape if self._vector_axis is None else (shape[self._vector_axis],)

    def __repr__(self) -> str:
        kind = "sparse" if self.is_sparse else "dense"
        return f"<Matrix {expression.show(self._bound().shape)}, {kind} {self.dtype}>"

    def __array__(self, *_: Any, **__: Any) -> np.ndarray:
        raise UsageError("A Matrix is lazy and distributed. Call to_numpy() to compute it and bring it here.")

    def explain(self) -> str:
        """The plan after its rewrites, an operation a line. It runs nothing."""
        return optimizer.explain(optimizer.optimize(self._bound()))

    @property
    def T(self) -> Matrix:
        axis = None if self._vector_axis is None else 1 - self._vector_axis
        return Matrix(expression.transpose(self._node), self._operands, axis)

    def __matmul__(self, other: Any) -> Matrix:
        return _product(self, self._operand(other, scalars=False))

    def __rmatmul__(self, other: Any) -> Matrix:
        return _product(self._operand(other, scalars=False), self)

    __add__, __radd__ = _operator("+"), _operator("+", reflected=True)
    __sub__, __rsub__ = _operator("-"), _operator("-", reflected=True)
    __mul__, __rmul__ = _operator("*"), _operator("*", reflected=True)
    __truediv__, __rtruediv__ = _operator("/"), _operator("/", reflected=True)

    def __neg__(self) -> Matrix:
        return self * -1

    def astype(self, dtype: Any) -> Matrix:
        if dtype not in ("float32", "float64", np.float32, np.float64, float):
            raise UsageError(f"A matrix holds float32 or float64, not {dtype!r}.")
        return Matrix(expression.cast(self._node, np.dtype(dtype).name), self._operands, self._vector_axis)

    def row_sums(self) -> Matrix:
        return self._reduced("sum", 1)

    def row_means(self) -> Matrix:
        return self._reduced("mean", 1)

    def row_norms(self) -> Matrix:
        """The Euclidean length of each row. `A / A.row_norms()` scales each to 1."""
        return self._reduced("norm", 1)

    def column_sums(self) -> Matrix:
        return self._reduced("sum", 0)

    def column_means(self) -> Matrix:
        return self._reduced("mean", 0)

    def column_norms(self) -> Matrix:
        return self._reduced("norm", 0)

    def sum(self, *, workers: int | None = None, device: str | None = None) -> float:
        return self._total("sum", workers, device)

    def mean(self, *, workers: int | None = None, device: str | None = None) -> float:
        return self._total("mean", workers, device)

    def norm(self, *, workers: int | None = None, device: str | None = None) -> float:
        """The Frobenius norm."""
        return self._total("norm", workers, device)

    def map_blocks(
        self,
        fn: Callable[[Any], Any],
        *,
        columns: int | None = None,
        sparse: bool | None = None,
        library: str = "array",
    ) -> Matrix:
        """The matrix whose rows are `fn` of blocks of these rows. `fn` returns as many rows as it gets.

        Args:
            columns: The result's width, which lets a later mismatch be reported before a job starts.
            sparse: Whether `fn` returns SciPy sparse arrays. Unset, it does if this matrix is sparse.
            library: Dense blocks come as `"array"` (NumPy, or CuPy on a GPU) or `"torch"`. Sparse ones are
                SciPy CSR arrays.
        """
        if not callable(fn):
            raise UsageError(f"map_blocks needs a function, not a {type(fn).__name__}.")
        if library not in (("array",) if self.is_sparse else ("array", "torch")):
            raise UsageError(
                f"library is 'array', or 'torch' for a dense matrix; {library!r} cannot be used here."
            )
        width = None if columns is None else check_count(columns, "columns")
        node = expression.map_blocks(
            self._node, fn, library, self.is_sparse if sparse is None else sparse, width
        )
        return Matrix(node, self._operands)

    def to_numpy(self, *, workers: int | None = None, device: str | None = None) -> np.ndarray:
        """Compute the matrix and bring it here as a dense array, its rows in ascending order of index."""
        matrix = self._collect("to_numpy", workers, device)
        array = matrix.toarray() if self.is_sparse else matrix
        return array if self._vector_axis is None else array.ravel()

    def to_scipy(self, *, workers: int | None = None, device: str | None = None) -> scipy.sparse.csr_array:
        """Like `to_numpy`, as a sparse array of two dimensions."""
        return scipy.sparse.csr_array(self._collect("to_scipy", workers, device))

    def to_table(
        self, form: str | None = None, *, workers: int | None = None, device: str | None = None
    ) -> Table:
        """Compute the matrix into a persisted table.

        Args:
            form: `"rows"` gives `id` and `vector`, or for a sparse matrix `id`, `indices` and `entries`.
                `"entries"` gives `row_index`, `column_index` and `entry`. Unset, entries if it is sparse.
        """
        form = check_choice(form or ("entries" if self.is_sparse else "rows"), "form", ("rows", "entries"))
        done = self._run("to_table", lambda job: job.write(form), workers, device, writes=True)
        return done.tables["matrix"]

    def persist(self, *, workers: int | None = None, device: str | None = None) -> Matrix:
        """Compute the matrix now, and return one that reads the result, which is kept while it is in use."""
        done = self._run("persist", lambda job: job.persist(), workers, device, writes=True)
        transposed, shape = done.values[0]
        stored = _of_output(done, shape, self._node.dtype, self.is_sparse)
        stored = stored.T if transposed else stored
        return Matrix(stored._node, stored._operands, self._vector_axis)

    def svd(
        self,
        k: int,
        *,
        tolerance: float | None = None,
        max_iterations: int | None = None,
        seed: int = 0,
        workers: int | None = None,
        device: str | None = None,
    ) -> tuple[Matrix, np.ndarray, np.ndarray]:
        """The `k` largest singular values and their vectors: `u`, which is a Matrix, then `s` and `vt`.

        A dense matrix of up to 1,024 columns is solved directly. Any other is iterated from a random start.

        Args:
            k: How many singular values or components to find.
            seed: Seeds the random start.
            tolerance: The relative residual to iterate to. Unset, 1e-4 for float32 and 1e-8 for float64.
            max_iterations: Raise `NumericalError` after this many passes over the matrix. Unset, 300.
        """
        options = tasks.spectral_options(self._bound().shape, k, tolerance, max_iterations, seed)
        options["repeatable"] = not expression.calls_user(self._node)
        done = self._run("svd", lambda job: job.svd(**options), workers, device, writes=True)
        count, written, s, vt = done.values[0]
        if written:
            u = _of_output(done, (count, k), self._node.dtype)
        else:
            unpersist(done.tables["matrix"])
            u = Matrix(self._node, self._operands) @ (vt.T / s).astype(self.dtype)
        return u, s.astype(self.dtype), vt.astype(self.dtype)

    def pca(
        self,
        k: int,
        *,
        tolerance: float | None = None,
        max_iterations: int | None = None,
        seed: int = 0,
        workers: int | None = None,
        device: str | None = None,
    ) -> PCA:
        """The `k` principal components of the rows. The options are `svd`'s, and sparse stays sparse."""
        options = tasks.spectral_options(self._bound().shape, k, tolerance, max_iterations, seed)
        found = self._run("pca", lambda job: job.pca(**options), workers, device).values[0]
        return PCA.of(models.principal_components(self._node.dtype, *found))

    def qr(self, *, workers: int | None = None, device: str | None = None) -> tuple[Matrix, np.ndarray]:
        """The thin QR of a tall matrix: `q`, a dense Matrix, and `r`, whose diagonal is not negative."""
        done = self._run("qr", lambda job: job.qr(), workers, device, writes=True)
        shape, r = done.values[0]
        return _of_output(done, shape, self._node.dtype), r.astype(self.dtype)

    def lstsq(
        self,
        b: Any,
        ridge: float = 0.0,
        *,
        tolerance: float | None = None,
        max_iterations: int | None = None,
        workers: int | None = None,
        device: str | None = None,
    ) -> np.ndarray:
        """The float64 x that minimises ‖Ax - b‖² + ridge ‖x‖². Dependent columns need a ridge.

        Args:
            b: An array or a Matrix, of one column or several.
            ridge: The penalty on the squared coefficients.
            tolerance: For a sparse matrix, the relative residual of the normal equations. Unset, 1e-12.
            max_iterations: Raise `NumericalError` after this many. Unset, ten a column and at least 1,000.
                A dense matrix is factorised, and takes neither option.
        """
        options = tasks.lstsq_options(
            self.is_sparse, ridge=ridge, tolerance=tolerance, max_iterations=max_iterations
        )
        return self._solved("lstsq", lambda job: job.lstsq(**options), b, workers, device)

    def solve(
        self,
        b: Any,
        *,
        tolerance: float | None = None,
        max_iterations: int | None = None,
        workers: int | None = None,
        device: str | None = None,
    ) -> np.ndarray:
        """The float64 x of Ax = b, for a symmetric positive definite A, by conjugate gradients.

        Args:
            b: An array or a Matrix, of one column or several.
            tolerance: The largest ‖Ax - b‖ / ‖b‖ to accept. Unset, 1e-10.
            max_iterations: Raise `NumericalError` after this many. Unset, ten a row and at least 1,000.
        """
        options = check_stopping(None, max_iterations, tolerance)
        return self._solved("solve", lambda job: job.solve(**options), b, workers, device)

    def _bound(self) -> Node:
        """The expression with all that jobs have shown of its operands' shapes, checked again."""
        return expression.bind(self._node, {name: operand.shape for name, operand in self._operands.items()})

    def _along(self, axis: int) -> Matrix:
        """A vector turned to run along `axis`; a matrix as it is."""
        return self if self._vector_axis in (None, axis) else self.T

    def _operand(self, other: Any, scalars: bool = True, dtype: str | None = None) -> Matrix:
        if isinstance(other, Matrix):
            return other
        if isinstance(other, Table):
            raise UsageError(
                "A Table is not a matrix yet. Wrap it with Matrix.from_rows or Matrix.from_entries."
            )
        array = other if scipy.sparse.issparse(other) else real_array(other, "The operand")
        if array.ndim == 0 and not scalars:
            raise UsageError("A vector or a matrix is needed here, not a number. Use * to scale a matrix.")
        node = expression.constant(
            array.reshape(1, -1) if array.ndim == 1 else array, dtype or self._node.dtype
        )
        return Matrix(node, {}, 1 if array.ndim == 1 else None)

    def _elementwise(self, symbol: str, operand: Any, reflected: bool) -> Matrix:
        other, axis = self._operand(operand), self._vector_axis
        if axis is not None and other._vector_axis is not None:
            other = other._along(axis)
        elif isinstance(operand, Matrix) or other._node.shape != (1, 1):
            axis = None
        left, right = (other, self) if reflected else (self, other)
        return _joined(lambda *nodes: expression.elementwise(symbol, *nodes), left, right, axis)

    def _reduced(self, kind: str, axis: int) -> Matrix:
        return Matrix(expression.reduce(self._node, kind, axis), self._operands, 1 - axis)

    def _total(self, kind: str, workers: int | None, device: str | None) -> float:
        total = self.astype("float64")._reduced(kind, 0)._reduced(kind, 1)
        return float(total._collect(kind, workers, device)[0, 0])

    def _collect(self, name: str, workers: int | None, device: str | None) -> Any:
        done = self._run(name, lambda job: job.collect(), workers, device, from_every_rank=True)
        transposed, positions, parts = zip(*filter(None, done.values), strict=True)
        matrix = scipy.sparse.vstack(parts, format="csr") if self.is_sparse else np.concatenate(parts)
        order = np.concatenate(positions)
        matrix = matrix if (np.diff(order) == 1).all() else matrix[order.argsort()]
        return matrix.T if transposed[0] else matrix

    def _solved(
        self, name: str, action: Callable[[MatrixJob], Any], b: Any, workers: int | None, device: str | None
    ) -> np.ndarray:
        targets = self._operand(b, scalars=False, dtype="float64")._along(0)
        expression.check_system(self._bound().shape, targets._bound().shape, square=name == "solve")
        x = self._run(name, action, workers, device, targets).values[0]
        return x if targets._vector_axis is None else x[:, 0]

    def _run(
        self,
        name: str,
        action: Callable[[MatrixJob], Any],
        workers: int | None,
        device: str | None,
        *others: Matrix,
        writes: bool = False,
        from_every_rank: bool = False,
    ) -> GangResult:
        """Run the action as one gang, and remember the shapes that it finds."""
        matrices = (self, *others)
        for matrix in matrices:
            matrix._bound()  # A mismatch is reported before a job starts.
        operands = {key: operand for matrix in matrices for key, operand in matrix._operands.items()}
        roots = [matrix._node for matrix in matrices]
        done = algorithms.run(
            name,
            tasks.matrix_task(roots, action, from_every_rank=from_every_rank),
            {key: operand.snapshot() for key, operand in operands.items()},
            outputs=["matrix"] * writes,
            workers=workers,
            device=device,
            # A product of two small tables can be large, and a user's function may expect a GPU.
            may_be_small=len(operands) == 1 and not expression.calls_user(*roots),
        )
        for key, shape in done.values[0][0].items():
            operands[key].shape = shape
        return GangResult([value for _, value in done.values], done.tables)


@dataclass(frozen=True, eq=False)
class PCA:
    """Principal components. The fields mean what those of scikit-learn's `PCA` do."""

    components: np.ndarray
    """One row for each component, with its largest value positive."""
    mean: np.ndarray
    singular_values: np.ndarray
    explained_variance: np.ndarray
    explained_variance_ratio: np.ndarray
    _exact: tuple[np.ndarray, np.ndarray] | None = field(default=None, repr=False)
    """The mean and the components in float64, where the rows are far larger than their coordinates."""

    @staticmethod
    def of(fitted: models.Fitted) -> PCA:
        values = dict(fitted.values)
        exact = (values["mean"], values["components"]) if values.pop("is_delicate") else None
        dtype = np.float32 if values.pop("is_float32") else np.float64
        with np.errstate(over="ignore"):
            return PCA(**{name: part.astype(dtype) for name, part in values.items()}, _exact=exact)

    def save(self, folder: Location) -> None:
        """Write the model for `load` and `ML_PREDICT`, replacing one that is there in one step."""
        mean, components = self._exact or (self.mean, self.components)
        facts = {"is_delicate": self._exact is not None, "is_float32": self.mean.dtype == np.float32}
        values = vars(self) | {"mean": mean, "components": components} | facts
        models.Fitted(models.PCA, values).save(locate(folder, "folder"))

    def transform(self, matrix: Matrix) -> Matrix:
        """The coordinates of the matrix's rows along the components. Lazy."""
        if not isinstance(matrix, Matrix):
            raise UsageError(
                f"transform needs a Matrix, not a {type(matrix).__name__}. Use Matrix.from_rows."
            )
        mean, components = self._exact or (self.mean, self.components)
        rows = matrix if self._exact is None else matrix.astype("float64")
        found = rows @ components.T - components @ mean if rows.is_sparse else (rows - mean) @ components.T
        return found if self._exact is None else found.astype(np.result_type(matrix.dtype, self.mean).name)


def _product(left: Matrix, right: Matrix) -> Matrix:
    axis = 0 if right._vector_axis is not None else None if left._vector_axis is None else 1
    return _joined(expression.product, left._along(1), right._along(0), axis)


def _joined(build: Callable[[Node, Node], Node], left: Matrix, right: Matrix, axis: int | None) -> Matrix:
    # Check with the shapes that jobs have shown since, but keep the nodes: their identity marks AᵀA.
    build(*(replace(side._node, shape=side._bound().shape) for side in (left, right)))
    return Matrix(build(left._node, right._node), {**left._operands, **right._operands}, axis)


def _row_count(table: Table) -> int | None:
    manifest = manifest_of(table)
    return None if manifest is None else manifest.rows


def _of_table(table: Table, form: str, fields: tuple[str, ...], index: str | None, shape: Shape) -> Matrix:
    dtype = tasks.element_type(schema_of_table(table), form, fields, index)
    return _of_operand(
        Operand(algorithms.narrowed(table, [*fields, index]), shape), form, fields, index, dtype
    )


def _of_output(done: GangResult, shape: Shape, dtype: str, sparse: bool = False) -> Matrix:
    form, fields = ("sparse rows", ("indices", "entries")) if sparse else ("rows", ("vector",))
    return _of_operand(Operand(done.tables["matrix"], shape), form, fields, "id", dtype)


def _of_operand(
    operand: Operand, form: str, fields: tuple[str, ...], index: str | None, dtype: str
) -> Matrix:
    node = expression.source(MatrixSource(operand.name, form, fields, index), operand.shape, dtype)
    return Matrix(node, {operand.name: operand})
