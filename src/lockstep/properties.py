"""What the compiler knows about operators beyond their schemas, tags and rules: `op in properties.SEES_STORAGE`."""

from __future__ import annotations

from fnmatch import fnmatchcase

from lockstep.torch_private import Operator, schema_of


class Operators:
    """A set of operators, each given as `name`, as `name.overload`, or as a pattern with `*` for a family of names.

    A name outside ATen has its namespace. With `in_place`, each name also stands for the one with an underscore added.
    """

    def __init__(self, *rows: str, in_place: bool = False) -> None:
        words = " ".join(rows).split()
        self.names = {word + suffix for word in words if "*" not in word for suffix in ("", "_" * in_place)}
        self._patterns = [word for word in words if "*" in word]
        self._known: dict[int, tuple[Operator, bool]] = {}

    def __contains__(self, op: Operator | str) -> bool:
        if isinstance(op, str):
            return op in self.names
        if (found := self._known.get(id(op))) is None:  # an operator's own hash is written in Python
            name, overload = schema_of(op).name.removeprefix("aten::"), schema_of(op).overload_name
            named = name in self.names or f"{name}.{overload}" in self.names
            found = self._known[id(op)] = op, named or any(fnmatchcase(name, pattern) for pattern in self._patterns)
        return found[1]


class Functions(Operators):
    """A set of torch's functions, methods and attributes, by their names in Python."""


# Capture, which sees calls before they become operators.

# The guards on the inputs decide the answer, whatever the sizes are.
ASKS_METADATA = Functions(
    "dim ndimension element_size is_floating_point is_complex is_signed is_conj is_neg get_device result_type",
    "has_names dense_dim sparse_dim",
)
METADATA_FIELD = Functions(
    "ndim dtype device layout requires_grad is_leaf itemsize names is_cpu is_cuda is_meta is_sparse",
    "is_sparse_csr is_nested is_quantized is_mkldnn is_mps is_xpu is_xla is_mtia is_ipu is_maia is_vulkan",
)
VIEW_FIELD = Functions("data T mT H mH real imag")
SHAPE_FOLLOWS_DATA = Functions(
    "nonzero argwhere masked_select bincount _unique _unique2 unique_dim unique_consecutive _pack_padded_sequence",
    "_pad_packed_sequence combinations",
)
SEES_ADDRESSES = Functions(
    "data_ptr const_data_ptr untyped_storage storage_offset is_set_to numpy set_ resize_ resize_as_ is_shared",
    "is_pinned pin_memory record_stream _is_view is_inference from_file frombuffer",
)
CALLS_PYTHON = Functions("apply_ map_ map2_")
CHANGES_THE_OBJECT = Functions("retain_grad as_subclass _make_subclass __new__ __init__")
UNSEEN_BY_MODES = Functions("from_numpy frombuffer set_ as_subclass _make_subclass __new__ __init__")
LEAVES_STRIDED_LAYOUT = Functions("to_sparse to_sparse_csr to_mkldnn")
GIVES_SPARSE_PART = Functions("indices values _indices _values")
CHANGES_METADATA = Functions("t_ transpose_ squeeze_ unsqueeze_ swapaxes_ swapdims_ as_strided_ detach_ requires_grad_")
# Whether these make a new tensor depends on sizes and strides.
MAY_RETURN_ITS_INPUT = Functions("contiguous reshape reshape_as view unflatten flatten ravel to sum_to_size")
RETURNS_AN_EMPTY_INPUT = Functions("dropout feature_dropout alpha_dropout feature_alpha_dropout")
# Their native code takes the value of a tensor that is given for a size, or for `alpha` or `value`.
TAKES_SIZES = Functions(
    "view reshape expand repeat tile narrow select split split_with_sizes chunk unflatten topk roll pad",
    "as_strided new_zeros new_ones new_empty new_full",
)
FACTORY = Functions("zeros ones empty full arange eye rand randn randint randperm linspace")
TAKES_SCALARS = Functions("add sub addcmul addcdiv _foreach_add", in_place=True)
# The values of their number arguments decide no shape, stride or dtype.
_ARITHMETIC = (
    "add sub rsub mul div true_divide addcmul addcdiv lerp clamp clamp_min clamp_max fill masked_fill eq ne lt le gt ge"
)
TAKES_RUNTIME_NUMBERS = Functions(
    *(f"{name} _foreach_{name}" for name in _ARITHMETIC.split()),
    "__add__ __radd__ __iadd__ __sub__ __isub__ __mul__ __rmul__ __imul__ __truediv__ __itruediv__ __div__ __idiv__",
    "__eq__ __ne__ __lt__ __le__ __gt__ __ge__",
    in_place=True,
)
# Recurrent layers, whose native code does the work of several operators at each step.
RUNS_STEPS = Functions("lstm gru rnn_tanh rnn_relu")
# The kernel that they choose depends on the settings in `torch.backends`.
READS_CONVOLUTION_SETTINGS = Functions(
    "conv1d conv2d conv3d conv_transpose1d conv_transpose2d conv_transpose3d convolution lstm"
)

# Memory: what an operator reads, writes and returns.

# These write `running_mean` and `running_var`, and their schemas don't say so.
UPDATES_STATISTICS = Operators("native_batch_norm cudnn_batch_norm miopen_batch_norm batch_norm_update_stats")
_OPTIMIZERS = "_fused_adam_ _fused_adamw_ _fused_sgd_ _fused_adagrad_"
FUSED_OPTIMIZER = Operators(_OPTIMIZERS)
# These write only the elements that indices or a mask pick.
WRITES_SELECTED = Operators(
    "index_put_ _index_put_impl_ index_copy_ index_add_ index_fill_ index_reduce_ put_ embedding_renorm_",
    "scatter_ scatter_add_ scatter_reduce_ masked_fill_ masked_scatter_",
)
# These copy the whole storage of their first argument, or count from that storage's start.
SEES_STORAGE = Operators("as_strided_copy as_strided_scatter slice_scatter select_scatter diagonal_scatter")
# With the elementwise operators, some that compute the same whatever the layout of their operands.
IGNORES_STRIDES = Operators("_to_copy clone copy mm addmm bmm baddbmm sum mean amax amin gather _softmax _log_softmax")
CHANGES_STORAGE = Operators("set_ resize_ resize_as_ _resize_output_")
READS_ONLY_A_SHAPE = Operators("empty_like zeros_like ones_like new_empty new_zeros new_ones")
UNINITIALISED = Operators("empty* new_empty*")
# In forward, the results after the first are for backward alone, and may be partly uninitialised.
SAVES_WORKSPACE = Operators("*attention* *rnn* *cudnn_batch_norm*")
# Derivative formulas give these a factor that is made of sizes.
SCALES = Operators("mul div", in_place=True)
# The last result is a workspace for backward, which is made only in grad mode.
READS_GRAD_MODE = Operators("mkldnn_rnn_layer")

# Lowering.

# What these draw depends on the generator and on shapes, and on no tensor's values.
DRAWS_WITHOUT_READING = Operators(
    "bernoulli_.float bernoulli.p uniform_ normal_ exponential_ random_ cauchy_ geometric_ log_normal_",
    "rand rand_like randn randn_like randint randint_like.low_dtype randperm normal.float_float",
    "lockstep::random_state*",
)
# Which numbers these draw depends on whether the tensor that they fill has gaps.
FILLS_BY_LAYOUT = Operators("normal_ exponential_")
PUTS_AT_INDICES = Operators("index_put index_put_ _index_put_impl_ _unsafe_index_put")
# Their first result has the batch outermost. Its size decides nothing else, unless it changes the routine that runs.
CONVOLVES = Operators("convolution.default convolution_backward.default")
MAKES_CONSTANT = Operators("lift_fresh lift_fresh_copy")
COLLECTIVE = Operators("c10d::* _c10d_functional*")
# Like the operators that are marked as views, these need no data.
NEEDS_NO_DATA = Operators("_unsafe_view unsafe_split unsafe_split_with_sizes is_same_size profiler::* prim::*")
# Recording what their kernels call gives eager's own steps and roundings, each of which has a rule.
CALLS_OTHER_OPERATORS = Operators(
    "binary_cross_entropy_with_logits celu celu_ dist",
    "deg2rad deg2rad_ rad2deg rad2deg_ rot90 block_diag diag_embed diagonal_backward rrelu_with_noise_backward",
    "alias_copy diagonal_copy expand_copy permute_copy select_copy slice_copy squeeze_copy t_copy transpose_copy",
    "unbind_copy unfold_copy unsqueeze_copy view_copy split_copy split_with_sizes_copy",
)
# These take lists, and have no form for one tensor, so each call is split into calls on lists of one.
TAKES_ONLY_LISTS = Operators(_OPTIMIZERS, "_amp_foreach_non_finite_check_and_unscale_")
# On a complex tensor, these do the same to the real and the imaginary part.
ACTS_ON_EACH_PART = Operators(
    "neg sum mean cat stack where index index_select gather repeat flip roll tril triu constant_pad_nd masked_fill",
    "slice_backward select_backward index_put _index_put_impl index_add index_copy scatter_add",
    in_place=True,
)
# These can do so for both at once, on reals with a last dimension of two.
ACTS_ON_PAIRS = Operators("add sub clone copy cat slice_backward select_backward", in_place=True)
MAKES_SPARSE = Operators("_sparse_coo_tensor_with_dims_and_tensors")
# With the elementwise operators, those that leave each element in its place.
KEEPS_PLACES = Operators("alias detach clone _to_copy")
# The result is contiguous, and a library can be told where to put it.
MATRIX_PRODUCT = Operators("mm addmm bmm baddbmm")
# With the elementwise operators, those whose meta kernels are known to agree with eager. Many don't: they give the
# statistics of a normalisation another dtype, or the workspace of an LSTM another size.
EXACT_META_KERNEL = Operators(
    "mm addmm bmm baddbmm _to_copy copy_ fill_ zero_ empty_like zeros_like ones_like cat sum mean linalg_vector_norm",
    "embedding embedding_dense_backward _softmax _safe_softmax _log_softmax _softmax_backward_data",
    "_log_softmax_backward_data nll_loss_forward nll_loss_backward",
)
ATTENTION = Operators("*attention*")
BACKWARD = Operators("*backward*")

# With the elementwise operators, those whose graphs for larger sizes also hold where a measured size is 0 or 1.
HOLDS_WHEN_EMPTY = Operators(
    "view _unsafe_view _reshape_alias as_strided expand t transpose permute unsqueeze detach alias view_as_*",
    "_to_copy clone copy fill zero masked_fill where arange scalar_tensor bernoulli normal uniform rand* cat stack",
    "empty empty_like new_empty* zeros zeros_like new_zeros ones ones_like new_ones full full_like new_full",
    "index index_select gather embedding embedding_dense_backward index_put _index_put_impl index_add index_copy",
    "scatter scatter_add nonzero_static searchsorted sort cumsum select_backward slice_backward",
    "mm addmm bmm baddbmm sum mean any all native_layer_norm native_layer_norm_backward",
    "_softmax _log_softmax _softmax_backward_data _log_softmax_backward_data nll_loss_forward nll_loss_backward",
    "mse_loss* smooth_l1_loss* huber_loss* binary_cross_entropy* log_sigmoid_* _assert_async lockstep::*",
    in_place=True,
)
# These do so too, unless that size is the one of their `dim`.
ACTS_ALONG_DIM = Operators("select slice squeeze.dim split split_with_sizes unbind max.dim min.dim argmax argmin topk")
NEVER_FILLED = -0x5E1EC7  # as the `fill_value` of `nonzero_static`, says that its size is the number of positions

# Algebra and cost.

CONVOLUTION = Operators("convolution convolution_backward")
SOFTMAX = Operators("_softmax _log_softmax _softmax_backward_data _log_softmax_backward_data")
# Where the result has the shape of the first argument, each of its elements is a copy of the same one of that.
COPIES = Operators("clone _to_copy slice_backward")
# Each result is linear in the first argument, so zeros there give zeros.
LINEAR_IN_FIRST = Operators(
    "clone _to_copy slice_backward mul div neg sum mean mm",
    "_softmax_backward_data _log_softmax_backward_data native_layer_norm_backward native_dropout_backward",
    "_prelu_kernel_backward elu_backward gelu_backward hardsigmoid_backward hardswish_backward hardtanh_backward",
    "leaky_relu_backward log_sigmoid_backward mish_backward sigmoid_backward silu_backward softplus_backward",
    "tanh_backward threshold_backward",
    in_place=True,
)
# As cheap to compute again as those that PyTorch tags as pointwise.
CHEAP = Operators(
    "_to_copy clone copy fill zero masked_fill where threshold hardtanh hardswish arange scalar_tensor",
    "empty empty_like zeros zeros_like new_zeros ones ones_like new_ones full full_like new_full",
    in_place=True,
)

# Rounding, which sets how far a program may be from the `aten` backend.

ACCUMULATES = Operators("*mm* *conv* *sum* *mean* *var* *norm* *softmax* *attention* *pool* *loss* *recurrence")
# ATen may add up long sums in the tensor's own dtype: always in the first set, and for 16 bits on a CPU in the second.
LONG_SUMS = Operators("*sum* *mean* *var* *norm* *embedding_dense_backward* *index_add* *scatter_add* *index_put*")
LONG_SUMS_IN_16_BITS = Operators("*loss* *softmax*")
NEVER_ROUNDS = Operators(
    "clone neg abs sign sgn relu threshold_backward where masked_fill clamp clamp_min clamp_max maximum minimum",
    "floor ceil round trunc",
    in_place=True,
)

# On a GPU.

# These wait for the device, or read its memory from the host, which the capture of a CUDA graph forbids.
SYNCHRONISES = Operators(
    "linalg_* _linalg_* cholesky* _cholesky* lu_* triangular_solve* geqrf* ormqr* _fft_* _ctc_loss* _cudnn_ctc_loss*",
    "_cudnn_rnn* _embedding_bag* embedding_dense_backward* embedding_renorm* histc* index_put* _index_put_impl* put*",
    "masked_scatter* multinomial* normal.Tensor_float normal.Tensor_float_out normal.Tensor_Tensor",
    "normal.Tensor_Tensor_out",
)
# These assert on the device about floats. So does nearly anything that takes indices.
ASSERTS = Operators("binary_cross_entropy* *_assert_async bernoulli* poisson*")
# Their dropout's seed and offset are tensors: on the GPU while a CUDA graph is captured, and otherwise on the host.
PASSES_SEEDS = Operators(
    "_scaled_dot_product_efficient_attention _scaled_dot_product_efficient_attention_backward",
    "_efficient_attention_forward _efficient_attention_backward",
)
