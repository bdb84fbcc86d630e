"""`make test-federated` runs these tests in an environment that has Flower. Elsewhere they are skipped."""

import os

os.environ.update(FLWR_TELEMETRY_ENABLED="0", FLWR_DISABLE_UPDATE_CHECK="1", ORT_DISABLE_TELEMETRY="1")
