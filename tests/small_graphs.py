"""Small models in ONNX's text syntax, and onnxruntime as the judge of what they take."""

import re

import onnx
import onnxruntime

_CLASSICAL = re.compile(
    r"\b(ArrayFeatureExtractor|Binarizer|CategoryMapper|DictVectorizer|FeatureVectorizer|Imputer|LabelEncoder"
    r"|Linear[CR]\w+|Normalizer|OneHotEncoder|Scaler|SVM\w+|TreeEnsemble\w*)\b"
)


def model(inputs, nodes, stored="", opset=17, classical=3):
    """Its outputs are the values named `y`, `y2` and so on. Operators of ai.onnx.ml need no prefix."""
    opsets = f'"": {opset}, "ai.onnx.ml": {classical}, "com.microsoft": 1'
    body = _CLASSICAL.sub(r"ai.onnx.ml.\1", nodes.replace(";", "\n"))
    made = onnx.parser.parse_model(
        f"<ir_version: 9, opset_import: [{opsets}]> g ({inputs}) => () <{stored}> {{{body}}}"
    )
    for name in (name for node in made.graph.node for name in node.output):
        if re.fullmatch(r"y\d?", name):
            made.graph.output.add(name=name)
    return made


def runtime(made):
    options = onnxruntime.SessionOptions()
    options.log_severity_level = 4
    options.intra_op_num_threads = 1
    return onnxruntime.InferenceSession(made.SerializeToString(), options)


def runs(session, call):
    failures = onnxruntime.capi.onnxruntime_pybind11_state
    try:
        session.run(None, call)
    except (failures.Fail, failures.InvalidArgument, failures.RuntimeException):
        return False
    return True
