from ._comparing import Cause as Cause
from ._comparing import Comparison as Comparison
from ._comparing import Layer as Layer
from ._comparing import OutputDifference as OutputDifference
from ._comparing import compare_models as compare_models
from ._reports import CaseResult as CaseResult
from ._reports import Outcome as Outcome
from ._reports import Report as Report
from ._reports import ReportChanges as ReportChanges
from ._reports import compare_reports as compare_reports
from ._reports import merge_reports as merge_reports
from ._reports import write_html as write_html
from ._reports import write_junit as write_junit
from ._runner import run as run
from ._selection import Selection as Selection
from ._selection import export as export
from ._settings import Settings as Settings
from ._suites import suite_names as suite_names

# isort: split
# Not public: for the other packages of onnxbind.
from ._known import KnownFailures as KnownFailures
from ._known import open_known_failures as open_known_failures
from ._reports import CHANGES as CHANGES
from ._reports import ReportedRun as ReportedRun
from ._reports import group_by_run as group_by_run
from ._reports import is_rerun as is_rerun
from ._reports import pass_rate as pass_rate
from ._reports import run_labels as run_labels
from ._reports import settings_text as settings_text
from ._runner import SuiteRun as SuiteRun
from ._selection import chosen_suites as chosen_suites
from ._versions import recorded_versions as recorded_versions
