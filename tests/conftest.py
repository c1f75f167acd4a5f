import pytest


@pytest.fixture(params=["cpu"])
def provider(request):
    return request.param
