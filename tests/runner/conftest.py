import pytest

from torchchat.runner.api import load
from torchchat.runner.backends.drawing import HostDrawer


class EagerToRunAhead(HostDrawer):
    """Feeds itself as a GPU's drawer does, so that the engine's running ahead is tested without a GPU."""

    lookahead = 2
    repeats = 0

    def start(self, rows, draw_at_once):
        self.rows, self.last = rows, super().start(rows, draw_at_once)
        return self.last

    def repeat(self):
        self.repeats += 1
        rows = []
        for index, row in enumerate(self.rows):
            token, seen = self.last.token(index), None if row.seen is None else row.seen.copy()
            if seen is not None:
                seen[token] = True
            rows.append(row._replace(token=token, position=row.position + 1, seen=seen))
        return self.start(rows, True)


@pytest.fixture(scope="module", params=["eager", "running ahead", "static"])
def loaded(request, device, tiny_folder, exported):
    """`load` with further options, for each way of taking steps. Always float32."""
    if (request.param, device) == ("running ahead", "cuda"):
        pytest.skip("a CUDA artifact runs ahead by itself")

    def load_with(**options):
        if request.param == "static":
            return load(exported(tiny_folder, device=device, dtype="fp32"), **options)
        model = load(tiny_folder, device=device, dtype="fp32", **options)
        if request.param == "running ahead":
            model.engine.backend.drawer = EagerToRunAhead(model.engine.backend.step)
        return model

    return load_with
