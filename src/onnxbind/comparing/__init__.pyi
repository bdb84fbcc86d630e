from ._comparison import compare_models as compare_models
from ._measure import Judge as Judge
from ._measure import Judgment as Judgment
from ._measure import nudged as nudged
from ._results import Cause as Cause
from ._results import Comparison as Comparison
from ._results import Layer as Layer
from ._results import OutputDifference as OutputDifference
