from tests.in_process import real_workers, workers_in_process  # noqa: F401
