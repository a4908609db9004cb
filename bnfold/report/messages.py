"""Warnings, refusals and the check's findings: each is a record, and its words are here.

`Warn.FIXED_BATCH(batch=2)` makes the record. An error that only says what is damaged in a file
keeps its words where it is raised.
"""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from enum import Enum

from bnfold.report.spelling import spell_options


@dataclass(frozen=True)
class Message:
    kind: Wording
    facts: Mapping[str, object]

    def __str__(self) -> str:
        # Options first, so that nothing in a user's own names is taken for one.
        return spell_options(self.kind.value).format(**self.facts)


class Wording(Enum):
    def __call__(self, **facts: object) -> Message:
        return Message(self, facts)


def some(names: Sequence[str], most: int = 2) -> str:
    listed = ", ".join(names[:most])
    return f"{listed}, and {len(names) - most} more" if len(names) > most else listed


class Warn(Wording):
    """The result was written, and there is something to know about it."""

    # Loading
    SPATIAL_FIXED = (
        "{layers}: spatial=0 with one parameter for each channel, as old MXNet wrote it, was read "
        "as spatial=1; onnxruntime refuses the file as it came"
    )
    HALF_WEIGHTS = (
        "the weights are {dtype}, and so is the graph; export's <dtype='float32'> converts it"
    )
    UNTRAINED = (
        "the statistics of {layers} were never trained (mean 0, variance 1); "
        "load the trained weights first"
    )

    # Folding
    SEALED = (
        "{function} could use {layers} apart from what was folded with it, so a seal makes such a "
        "call raise; torch.jit.script and torch.fx need those layers in <keep>"
    )
    NOT_SIMPLIFIED = "the model was not simplified, because {cause}"
    UNMATCHED_KEEP = "{pattern} in <keep> matches no layer"
    WIDENED_RANGE = (
        "merging widened the weights' range of {count} layers, in {layer} to {ratio:,.0f} to 1; "
        "before you quantize per tensor, pass <equalize=True>"
    )
    NO_HARD_SWISH = (
        "opset {opset} has no HardSwish, so it stays decomposed at {nodes}; with <opset=14> it is "
        "one operator, which is faster in onnxruntime and ncnn"
    )
    IN_PARTS = "folded in parts, since {cause}"
    CHANGED_RETURNS = (
        "only the whole model computes the same: {modules} now return something else; "
        "name those that you use with <keep>"
    )
    KEPT_FOR_HOOKS = "the class was kept, so that the hooks of {modules} go on running"

    SENSITIVE_IF_QUIET = (
        "the model magnifies rounding on a zero or a faint input, where float16 is {error:.0%} "
        "off; if your data has such inputs, add one to <inputs>"
    )

    # Tracing
    FIXED_BATCH = (
        "the batch is fixed at {batch}, because the model's code depends on it, or an input has it "
        "on another axis than the first"
    )
    FIXED_AXES = (
        "not all axes of {name} can be dynamic: the model's code, a value that it has cached, or "
        "an example size of one fixes its shape at {shape}"
    )
    UNGUARDED = "with <guards=False>, the file is only right for {condition}"
    STILL_OBSERVING = "{quantizers} still observed; the export keeps the scales that they have now"
    FROZEN_STATE = "forward changes {name}, which ONNX holds constant"


class Holds(Wording):
    """The inputs that a guard lets through. A file quotes these, so they hold no source code."""

    BRANCH = "inputs that take the example's side of a branch"
    NUMBER = "inputs from which its code reads the example's number"


class Stays(Wording):
    """Why a node stays in float32."""

    NO_FORM = "it has no float16 form"
    CONSTANT = "the constant {name} reaches {peak:.3g}"
    RANGE = "{name} reaches {peak:.3g}"
    STATISTICS = "the statistics of {name} show values that float16 cannot hold"
    SUM = "a GPU would hold its sum in float16, where it can overflow"
    SPAN = "it lies between a square or a sum and a division, a root or a logarithm"
    NO_KERNEL = "CUDA may have no float16 kernel for it"
    CRASHES = "in float16 it would crash onnxruntime's optimizer"
    KEPT = "<keep> names it"
    NOT_REACHED = "no input ran its {body}"
    COUNTS = "it computes with sizes or positions"
    LOSSY = "float16 would lose too much here"
    SAVES_A_CAST = "that saves a cast"


class Refuse(Wording):
    """Nothing was done, and the user can do something about that."""

    # Options
    BAD_KEPT_AS = "<kept_as> is conv or arithmetic, not {given!r}"
    BAD_RUNTIME = "<runtimes> takes opencv, openvino or ncnn, not {given!r}"
    RUNTIME_WITHOUT_CHECK = "<runtimes> goes with the check, which <verify=False> turns off"
    ONLY_FOR_FILES = "each of <runtimes> and <save_test_data> is for ONNX files: export the module"
    BAD_TOLERANCE = "<rtol> and <atol> must be finite numbers, zero or more, not {given}"
    BAD_DTYPE = "<dtype> is float32, float16, bfloat16 or float64, not {given}"
    BAD_DYNAMIC = "<dynamic> is batch, all, none or a list of axes, not {given!r}"
    BAD_RAW_INPUT = "<raw_input> takes uint8 or float32, nhwc and bgr, not {given!r}"
    RAW_INPUT_SHAPE = "<raw_input> needs a first input of floats, {wanted}, not {found}"
    BAD_NORMALIZATION = "<mean> and <std> take one number or {channels}, and <std> no zero"
    DEPLOYING_A_MODULE = (
        "each of <simplify>, <dynamic>, <outputs> and <raw_input> is for ONNX files: export the "
        "module"
    )
    DYNAMIC_OF_FILE = "<dynamic> of an ONNX file is none or batch, not {given!r}"
    NO_FIXED_SHAPE = "<dynamic='none'> needs a <shape> for input {name}, which takes {shape}"
    SEVERAL_FIXED_SHAPES = "<dynamic='none'> needs a <shape> for each input, and no second one"
    BATCH_STAYS = "the batch cannot be freed, so export the model with a dynamic one: {cause}"
    NEEDS_A_RUN = "the model does not run, so its batch cannot be freed: {cause}"
    NO_SUCH_TENSOR = "it has no tensor {name!r} for <outputs>; did you mean {alike}?"
    TENSOR_WITHOUT_TYPE = "the type of {name} is not known, so name another tensor for <outputs>"
    OPSET_OUT_OF_REACH = "opset {opset} cannot be written: {cause}"
    OPSET_WITHOUT_ONNX = "<opset> is for ONNX files, and {path} is none"

    # Models
    ALREADY_ONNX = "this is an ONNX model already: use fold"
    CLASS_OF_ONNX = "<keep_class=True> is for PyTorch modules, and this is an ONNX model"
    WEIGHTS_OF_ONNX = (
        "<weights>, <weights_key> and <model_args> are for PyTorch models: "
        "an ONNX file holds its own weights"
    )
    CHECKPOINT_AS_MODEL = "this is no ONNX model but {what}; pass it as <weights> with its factory"
    WEIGHTS_AS_MODEL = (
        "{path} holds weights but no model: name the model, as in FILE.py:FACTORY <weights> {path}"
    )
    NEEDS_TRUST = (
        "{what}, so opening it would run code from the file; pass <trust=True> if you trust its "
        "source"
    )
    MISPLACED_LOAD_OPTION = "<model_args> is for a factory, and <weights_key> for a checkpoint"
    ARGUMENTS_FOR_MODEL = "<model_args> is for a factory, and {name} is a model already"
    CANNOT_DOWNLOAD = (
        "{name} cannot be loaded: {cause}\nFor weights that cannot be downloaded, pass <weights>"
    )
    WHICH_WEIGHTS = (
        "{path}: it is not clear where the weights are among its keys {keys}; "
        "choose with <weights_key>"
    )
    OTHER_SIZES = "{path} does not fit the model: {causes}; it may need other <model_args>"
    EXTRA_WEIGHTS = (
        "{path} does not fit the model: unexpected keys {keys}; "
        "if it holds several networks, name one with <weights_key>"
    )
    TORCHSCRIPT = (
        "TorchScript cannot be captured. Pass the Python model that it was made from, "
        "or export it to ONNX"
    )
    NO_EXPORTER = (
        "neither of torch's exporters can write this model\n"
        "torch.export: {dynamo}\nTorchScript: {torchscript}"
    )
    CLEAN_UP_FAILS = "onnxscript's optimizer fails: {cause}"
    BAD_GRAPH = "the graph that torch has written cannot be read: {cause}"
    FIXED_AXIS = (
        "axis {axis} of {name} cannot be dynamic: the model, or an example size of one, fixes it "
        "at {size}"
    )
    NEEDS_EXAMPLE = "a PyTorch model needs an example input: pass one, or <shape> or <inputs>"
    TOO_LARGE_TO_GENERATE = (
        "input {name} would be {shape}, and the check generates at most {most:,} values; "
        "pass an array with <inputs>"
    )
    KEPT_AS_IN_CLASS = "<kept_as> needs a graph, and this model keeps its class: export it instead"
    KEPT_AS_IN_PARTS = "<kept_as> needs a graph, so export it instead: {cause}"
    STATE_IN_GRAPH = (
        "forward keeps state in {names}, which a captured graph would hold constant: "
        "pass <keep_class=True>"
    )

    NESTED_PADDING = (
        "the outputs may depend on the padded positions of {names}, which torch sets to zero "
        "under no_grad and computes otherwise"
    )
    USES_ORIGINAL = (
        "a copy of the model still uses the original's {name}, by way of a global or an object "
        "that cannot be copied; have forward reach its layers through self"
    )

    USED_APART = (
        "{first} and {second} were folded together, and this call uses them apart; fold again "
        "with either in <keep>"
    )
    FROZEN_APART = (
        "{first} and {second} are computed as one layer, and this call uses them apart; freeze "
        "again with this call as the example, or with none"
    )
    FROZEN_SCRIPT = (
        "TorchScript would let frozen statistics train again; call bnfold.nn.unfreeze first, or "
        "script the folded model"
    )
    OTHER_INPUT_TYPE = (
        "this model was captured for {name} of type {wanted}, not {found}; fold it again with an "
        "example of that type"
    )
    OTHER_INPUT_SHAPE = (
        "this model was not captured for the shape {shapes}, which breaks {condition}; fold it "
        "again with an example of that shape"
    )

    # Exports
    FROZEN_STATE = (
        "forward keeps state in {names}, which ONNX would hold constant; pass it in and out of "
        "forward, or export with <guards=False> to freeze it"
    )
    FROZEN_NUMBER = (
        "the trace would freeze a number that follows from the input's values, in {site}\n"
        "Keep it a tensor, or export with <guards=False> to freeze it"
    )
    STAND_IN = (
        "the symbolic of {name} writes operators that compute something other than its forward, so "
        "no file can be checked against the module; pass <verify=False> to get the file with those "
        "operators, or remove the symbolic to get what forward computes"
    )
    GUARD_OPSET = "the file holds only for {guard}, and a guard needs <opset={opset}> or later"
    NO_GUARD = "the file holds only for {guard}, which no guard can test; make fewer axes dynamic"
    SUM_OPSET = "{op} sums over repeated indices, which needs <opset={opset}> or later, in {site}"
    INDEXED_SUM = "it writes {op} as an overwrite, in {site}; use scatter_add"

    # Float16
    ONLY_FLOAT16 = "<dtype> can only be float16 here, not {given}"
    DTYPE_OF_MODULE = "<dtype> is for ONNX results: use export, or convert the module yourself"
    IO_TYPES_WITHOUT_FLOAT16 = "<keep_io_types=True> goes with <dtype='float16'>"
    FLOAT16_OF_FLOAT64 = "float16 is made from float32, and this model computes in float64"
    FLOAT16_NEEDS_INPUTS = (
        "what fits into float16 depends on the data, and the range of {name} is not known; pass "
        "real data with <inputs>"
    )
    FLOAT16_NEEDS_A_RUN = "what fits into float16 has to be measured, and the model fails: {cause}"
    UNSEEN_DATA = (
        "the statistics of {name} show real inputs that float16 cannot hold, unlike those given; "
        "<keep_io_types=True> leaves inputs and outputs in float32"
    )
    WRONG_IF_QUIET = (
        "in float16 the outputs would be at least {error:.0%} off for a zero or a faint input; "
        "name the layers that magnify small values with <keep>"
    )
    NOTHING_CONVERTED = "no weight of this model can go to float16, since {reason}"
    END_OUT_OF_RANGE = (
        "{name} reaches {peak:.3g}, which float16 cannot hold; <keep_io_types=True> leaves inputs "
        "and outputs in float32"
    )
    INPUT_TOO_FINE = (
        "float16 has too few digits for {names}, so the outputs would be {error:.0%} off; "
        "<keep_io_types=True> leaves inputs and outputs in float32"
    )

    # Questions
    OTHER_WEIGHTS = "{path} holds several sets of weights, {keys}: choose one with <weights_key>"
    IMPLIED_ARGUMENT = (
        "no checkpoint records {argument}, and {name} has another value for its pretrained "
        "weights: with <model_args>, pass {argument}={pretrained} if you started from those, and "
        "else {argument}={default}"
    )
    AMBIGUOUS_ARGUMENT = (
        "<model_args> {name}={text} would be text: write {name}={literal}, "
        "or {name}=\"'{text}'\" for the text"
    )
    IDLE_NORMALIZATION = (
        "<mean> and <std> would do nothing: they are for image files in <inputs> that go to an "
        "input of floats, or for export's <raw_input>"
    )
    NORMALIZATION_IN_BYTES = (
        "<mean> and <std> are for pixels between 0 and 1, and {given} looks like 0 to 255: "
        "divide them by 255"
    )
    TORCH_SAMPLE = (
        "{name} is a PyTorch file, which is not read as an input; save its tensors with "
        "numpy.save or numpy.savez"
    )

    # Outputs
    OTHER_ONNX_FORMAT = "cannot write {path}: {suffix} names another format than binary ONNX"
    ALSO_READ = "cannot write {path}: this command also uses it otherwise"
    LOSSY_IN_PLACE = "cannot write {path}: it is the source, and float16 has fewer digits"
    NO_TEST_DATA = "cannot write test data: the model draws random numbers, or no input runs"
    FOREIGN_TEST_DATA = "cannot write {path}: it holds test data that bnfold did not write"
    TRAINED_WEIGHTS = (
        "cannot write {path}: it is a checkpoint that bnfold did not write, and that the model "
        "may have read; name another file"
    )
    CHECKPOINT_OF_GRAPH = (
        "cannot write {path}: a checkpoint needs a class to load into, so pass <keep_class=True>"
    )
    PROGRAM_OF_PARTS = (
        "cannot write {path}: the model cannot be traced whole, so save it as .safetensors or .onnx"
    )
    OUTPUT_FORMAT = (
        "cannot write {path}: ONNX stays ONNX, and PyTorch goes to .pt2, .safetensors or .onnx"
    )

    # Verdicts
    DIFFERENT = "the result is not equivalent: {reason}"
    UNDECIDED = "the result could not be checked: {reason}. To skip the check, pass <verify=False>"


class Differs(Wording):
    """Why the verdict is "different"."""

    NAMES = "the {what} are {found} instead of {wanted}"
    NAMES_IN_ORDER = (
        "the {what} are {found} instead of {wanted}; <by_position=True> matches them in order"
    )
    INPUT_TYPE = "input {name} has type {found} instead of {wanted}"
    DOES_NOT_RUN = "the candidate does not run on {input}: {cause}"
    EXTRA_OUTPUT = "the candidate has an output {name} that the reference lacks"
    TENSOR = "{name} {how}, on {input}"
    STARTS_AT = "{name} {how}; it starts where {origin}"
    WHEN_OPTIMIZED = "with onnxruntime's optimizations on, {reason}"
    CRASHES = (
        "the Transpose ahead of the MatMul {name} crashes onnxruntime's optimizer on a CPU; in a "
        "file from bnfold's export or float16 conversion, it comes after the MatMul"
    )
    BY_STATE = "{reason}; forward keeps state in {names}"
    AT_A_SIZE = "{reason}; the result depends on a size, so make fewer axes dynamic"
    FEWER_SIZES = (
        "input {name} takes only {found} in the candidate, and the reference also runs on {input}; "
        "if that is meant, name the sizes that matter with <shape>"
    )
    BY_GUARD = "{reason}; that guard is for {line}"
    BY_PROVIDER = "{reason}; on the CPU the models agree, so this comes from {providers}"
    FIRST_IN = "{reason}; the first result that differs is that of {op} in {module}{line}"
    OVERFLOW = "{name} overflows float16, where it reaches {peak:.3g}; {reason}"
    IN_RUNTIME = "in {runtime}, {reason}"
    LOSES_GUARDS = (
        "the file has guards, which {runtime} would lose or cannot compute; export with fewer "
        "dynamic axes, or with <guards=False>"
    )
    FIRST_TENSOR = "{reason}; the first tensor that differs is {name}, from a {op}"
    ALSO_IN_ORIGINAL = "{reason}; the original fails there too"
    NOT_IN_ORIGINAL = "{reason}; the original is right there"
    IN_PART = "in {part}, {reason}"

    # How a tensor differs
    MISSING = "is missing"
    SHAPE = "has shape {found} instead of {wanted}"
    TYPE = "has type {found} instead of {wanted}"
    NOT_FINITE = "has NaN or infinity in other places"
    INTEGERS = "differs in {count} of {total} values"
    VALUES = "differs by {error:.1e}, over its limit of {limit:.1e}"
    CHANNEL = "differs by {error:.1e} in channel {channel}, over its limit of {limit:.1e}"
    LAST_AXIS = (
        "differs by {error:.1e} in channel {channel} of the last axis, over its limit of "
        "{limit:.1e}"
    )


class Undecided(Wording):
    """Why the verdict is "undecided"."""

    CANNOT_LOAD = "onnxruntime cannot load the {which}: {cause}"
    REFERENCE_FAILS = "the reference does not run on {input}: {cause}"
    NO_USUAL_SIZE = "{cause}; no usual size runs, so pass <shape> or <inputs>"
    NO_DECLARED_SHAPE = "input {name} has no declared shape; pass <shape> or <inputs>"
    NO_GENERATED_VALUES = "no values can be generated for input {name}; pass <inputs>"
    OUT_OF_MEMORY = "there is not enough memory to run both models"
    RANDOM = (
        "the model draws random numbers, which the file cannot draw alike; make them an input of "
        "forward"
    )
    OLD_OPSET = "a model has opset {opset}, and onnxruntime starts at {oldest}: {cause}"
    LARGE_OVERFLOW = (
        "{name} overflows float16 on {input}, which may be far larger than real data; pass that "
        "with <inputs>"
    )
    NO_TENSORS = "no output is a tensor"
    OUTPUT = "output {name} {why} on every input tried; pass inputs that exercise it with <inputs>"
    REGION = "the region that writes {name} differs, and {why}"

    # Why a region was not shown to agree
    VERSION_DOES_NOT_LOAD = "the {which}'s version does not load: {cause}"
    VERSION_DOES_NOT_RUN = "the candidate's version does not run: {cause}"
    NO_SYNTHETIC_VALUES = "no values can be generated for {names}"
    INCONCLUSIVE = "it {why} on every input tried"
    UNPAIRED_BRANCHES = "the branches of its If cannot be lined up"
    UNREACHED_CONSTANT = "no input reached the change to {name}"
    UNREACHED_ROWS = "not all rows of the table {name} could be looked up"
    UNREACHED_SIDE = "no input took both sides of the Where that writes {name}"
    UNREACHED_VALUES = "{name} {how} for values that no input gave it"


class Note(Wording):
    """What else there is to know about a check."""

    IN_REFERENCE = "in the reference, {note}"
    REGIONS_ONLY = "only the regions that differ were run, since {cause}"
    REFUSED = "the candidate raises an error on {input}, which the reference takes"
    FIXED_DRAWS = "the model draws random numbers, for which both sides got one fixed pattern"
    ONE_SHAPE = "no second shape was found that runs; pass one with <shape>"
    COARSER_CANDIDATE = "the candidate computes in {precision}; <rtol> allows for that"
    IN_FLOAT16 = "the candidate computes in float16; <dtype='float16'> or <rtol> allows for that"
    LARGE_INPUT = "{input} may be far larger than real data; judge on that with <inputs>"
    TIED_SHAPE = "{name} has a shape that ties decide, so its error was not measured"
    RARE_OUTLIERS = "{name} has a few values over its limit, as after a steep activation"
    FLOAT32_COPY = "onnxruntime cannot run this {precision} model, so float32 copies ran"
    OPTIMIZER_AT_FAULT = (
        "onnxruntime's optimizer is at fault: it makes the reference go wrong too, "
        "so the verdict rests on the unoptimized run"
    )
    NO_LAYOUT_OPTIMIZER = (
        "onnxruntime's layout optimizer was left out, since it would hold a second copy of the "
        "weights"
    )
    AMPLIFIED_ROUNDING = "{name} differs end to end by ties or rounding: every region agrees"
    TIED_ORDER = "{name} has nearly the same values, in an order that ties decide"
    QUANTIZATION_NOISE = "{name} is quantized on the way, and agrees within the quantization noise"
    STEADY_INTEGERS = "output {name} had the same integers on every input tried"
    LEFT_TO_OTHER = "{provider} left {count} of the nodes to {other}: {ops}"
    SOFTWARE_DRIVER = "{provider} found no GPU, and ran on a software driver"
    TF32 = "{provider} may have used TF32; set NVIDIA_TF32_OVERRIDE=0 before it starts"
    UNCOUNTED_NODES = (
        "onnxruntime {version} does not say which nodes {provider} left to the CPU; that needs 1.24"
    )
