from ._comparing import Cause as Cause
from ._comparing import Comparison as Comparison
from ._comparing import Layer as Layer
from ._comparing import OutputDifference as OutputDifference
from ._comparing import compare_models as compare_models
from ._export import export as export
from ._reports import CaseResult as CaseResult
from ._reports import Outcome as Outcome
from ._reports import Report as Report
from ._runner import run as run
from ._selection import Selection as Selection
from ._settings import Settings as Settings
from ._suites import suite_names as suite_names

# isort: split
# Not public: for the other packages of onnxbind.
from ._known import KnownFailures as KnownFailures
from ._known import KnownFailuresEditor as KnownFailuresEditor
from ._known import is_jsonc as is_jsonc
from ._known import read_rules as read_rules
from ._reports import CHANGES as CHANGES
from ._reports import ReportedRun as ReportedRun
from ._reports import change as change
from ._reports import is_rerun as is_rerun
from ._reports import line_up as line_up
from ._reports import merge as merge
from ._reports import pass_rate as pass_rate
from ._reports import run_labels as run_labels
from ._reports import settings_text as settings_text
from ._reports import unlike_settings as unlike_settings
from ._reports import write_junit as write_junit
from ._reports._html import write_html as write_html
from ._runner import SuiteRun as SuiteRun
from ._selection import chosen_suites as chosen_suites
from ._versions import recorded_versions as recorded_versions
