from tests.quantization.conftest import source, worker

__all__ = ["source", "worker"]
