import pytest

from relight.backends.triton.device import Gpu
from relight.backends.triton.interpreter import Interpreter
from tests.support.hardware import ON_GPU


@pytest.fixture
def device():
    return Gpu(0) if ON_GPU else Interpreter()
