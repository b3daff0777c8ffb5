import pytest

torch = pytest.importorskip("torch", reason="PyTorch is not installed")


@pytest.fixture(params=["cpu", pytest.param("cuda", marks=pytest.mark.gpu)])
def device(request):
    if request.param == "cuda" and not torch.cuda.is_available():
        pytest.skip("this build of PyTorch finds no GPU")
    return request.param


@pytest.fixture(autouse=True)
def _seeded():
    torch.manual_seed(0)
