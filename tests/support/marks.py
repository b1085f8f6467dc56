"""pytest marks that several test modules share."""

import pytest

import mta

requires_launch_cache = pytest.mark.skipif(not mta.is_launch_cache_enabled(), reason="the launch cache is disabled")
