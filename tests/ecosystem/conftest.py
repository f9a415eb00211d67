import os

import pytest

os.environ.update(HF_HUB_OFFLINE="1", HF_DATASETS_DISABLE_PROGRESS_BARS="1", LITDATA_DISABLE_VERSION_CHECK="1")
os.environ.update(NO_ALBUMENTATIONS_UPDATE="1")
pytest.register_assert_rewrite("tests.ecosystem.promises")
