import pytest

from anybit import ops
from anybit.backends import dispatch


@pytest.fixture
def use_backend(monkeypatch):
    """Changes ANYBIT_BACKEND within this process. Tensors packed before then cannot be used."""

    def forget():
        dispatch.dispatch_for.cache_clear()
        ops._cpu_linear.cache_clear()

    def use(name):
        monkeypatch.setenv("ANYBIT_BACKEND", name)
        forget()

    yield use
    forget()
