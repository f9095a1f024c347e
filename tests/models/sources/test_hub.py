"""The real Hub client against a stand-in on the loopback interface."""

import hashlib
import io
import shutil
import threading
from collections import Counter
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from pathlib import Path

import pytest
import torch
from huggingface_hub import constants
from safetensors.torch import load_file

from tests.tiny_models import save_tiny_llama
from torchchat.models.errors import TorchchatError
from torchchat.models.sources.source import open_model
from torchchat.runner.cli.main import main

REPO = "owner/tiny"
TOKEN = "hf_notARealToken"


class Handler(BaseHTTPRequestHandler):
    def do_GET(self):
        hub, name = self.server, self.path.rpartition("/")[2]
        hub.requests.append((self.command, name, self.headers["Authorization"]))
        body = hub.files.get(name, b"")
        status, code = hub.failures.get(name) or ((200, None) if body else (404, "EntryNotFound"))
        digest = hashlib.sha256(body).hexdigest()
        if status == 200 and hub.storage and self.command == "GET" and name.endswith(".safetensors"):
            status, body = 302, b""
        if status == 200 and hub.honours_ranges and (wanted := self.headers["Range"]):
            status, body = 206, body[int(wanted.removeprefix("bytes=").removesuffix("-")) :]
        self.send_response(status)
        if status == 302:
            self.send_header("Location", f"http://127.0.0.1:{hub.storage.server_port}/{name}")
        if code:
            self.send_header("X-Error-Code", code)
        self.send_header("X-Repo-Commit", "a" * 40)
        self.send_header("ETag", f'"{digest}"')
        self.send_header("Content-Length", str(len(body)))
        self.end_headers()
        if self.command == "GET" and name == hub.cut:  # Half arrives, and the connection drops.
            body, hub.cut, hub.failures[name] = body[: len(body) // 2], None, hub.after_cut
        if self.command == "GET" and status < 300:
            hub.sent[name] += len(body)
            self.wfile.write(body)

    do_HEAD = do_GET

    def log_message(self, *_):
        pass


class Hub(ThreadingHTTPServer):
    def __init__(self, files):
        super().__init__(("127.0.0.1", 0), Handler)
        self.files, self.failures, self.requests, self.cut = files, {}, [], None
        self.after_cut, self.honours_ranges, self.storage, self.sent = (403, None), True, None, Counter()
        threading.Thread(target=self.serve_forever, args=(0.01,), daemon=True).start()

    def downloads(self):
        return {name for method, name, _ in self.requests if method == "GET"}

    def stop(self):
        self.shutdown()
        self.server_close()


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    return save_tiny_llama(tmp_path_factory.mktemp("tiny"), max_shard_size="300KB")


@pytest.fixture
def hub(folder, tmp_path, monkeypatch):
    hub = Hub(
        {file.name: file.read_bytes() for file in folder.iterdir()} | {"pytorch_model.bin": b"unwanted"}
    )
    endpoint = f"http://127.0.0.1:{hub.server_port}"
    monkeypatch.setattr(constants, "ENDPOINT", endpoint)
    monkeypatch.setattr(
        constants, "HUGGINGFACE_CO_URL_TEMPLATE", endpoint + "/{repo_id}/resolve/{revision}/{filename}"
    )
    monkeypatch.setattr(constants, "HF_HUB_CACHE", str(tmp_path / "cache"))
    monkeypatch.setattr(constants, "HF_HUB_OFFLINE", False)
    monkeypatch.setattr(constants, "HF_HUB_ETAG_TIMEOUT", constants.DEFAULT_ETAG_TIMEOUT)
    monkeypatch.setattr(constants, "HF_HUB_DISABLE_IMPLICIT_TOKEN", True)
    monkeypatch.setattr(constants, "HF_HUB_DISABLE_TELEMETRY", True)
    monkeypatch.setenv("HOME", str(tmp_path))
    monkeypatch.delenv("TORCHCHAT_MODELDIR", raising=False)
    yield hub
    hub.stop()


def test_only_needed_files_are_downloaded_and_only_once(hub, folder, capsys):
    source = open_model(REPO, hf_token=TOKEN)
    assert (source.name, source.text) == (REPO, open_model(str(folder)).text)
    assert hub.downloads() == {file.name for file in folder.iterdir()}
    assert {token for _, _, token in hub.requests} == {f"Bearer {TOKEN}"}
    assert capsys.readouterr().out == ""
    hub.requests.clear()
    assert open_model(REPO).config == open_model(REPO, random_weights=True).config == source.config
    assert hub.requests == []


@pytest.mark.parametrize(
    ("failure", "message"),
    [
        ((401, None), "log in"),
        ((401, "GatedRepo"), "log in"),
        ((403, "GatedRepo"), rf"Accept its licence at http://127.0.0.1:\d+/{REPO}"),
        ((403, None), "Accept its licence"),
        ((404, "RepoNotFound"), "no such model"),
        ((404, "EntryNotFound"), "no config.json"),
        ((503, None), "503"),
    ],
)
def test_a_refusal_says_what_to_do_and_hides_the_token(hub, capsys, failure, message):
    hub.failures["config.json"] = failure
    with pytest.raises(TorchchatError, match=message) as caught:
        open_model(REPO, hf_token=TOKEN)
    assert TOKEN not in str(caught.value) + "".join(capsys.readouterr())


def test_with_the_hub_down_a_cached_model_still_opens(hub):
    config = open_model(REPO).config
    hub.stop()
    assert open_model(REPO).config == config
    with pytest.raises(TorchchatError, match="offline"):
        open_model("owner/other")


def test_offline_mode_and_random_weights_make_no_request(hub, monkeypatch):
    assert open_model("llama3", random_weights=True).config.layers == 32
    with pytest.raises(TorchchatError, match="downloads nothing"):
        open_model(REPO, random_weights=True)
    monkeypatch.setattr(constants, "HF_HUB_OFFLINE", True)
    with pytest.raises(TorchchatError, match="HF_HUB_OFFLINE"):
        open_model(REPO)
    assert hub.requests == []


def test_a_rerun_finishes_an_interrupted_download(hub):
    last = max(name for name in hub.files if name.endswith(".safetensors"))
    hub.failures[last] = (403, None)
    with pytest.raises(TorchchatError, match="403"):
        open_model(REPO)
    hub.failures.clear()
    hub.requests.clear()
    open_model(REPO)
    assert hub.downloads() == {last}


def test_a_mirrors_bare_404_for_an_optional_file_is_no_error(hub):
    hub.failures["chat_template.jinja"] = (404, None)
    assert open_model(REPO).text.chat_template is None


def test_another_architecture_is_refused_before_its_weights_download(hub):
    hub.files["config.json"] = b'{"model_type": "mamba"}'
    with pytest.raises(TorchchatError, match="mamba"):
        open_model(REPO)
    assert hub.downloads() == {"config.json"}


def test_a_local_checkpoint_takes_no_weights_from_the_hub(hub, folder, tmp_path):
    bare = shutil.copytree(folder, tmp_path / "bare", ignore=shutil.ignore_patterns("*config*", "token*"))
    assert open_model(REPO, checkpoint_path=bare).text.stop_ids == (2,)
    assert not any("safetensors" in name for name in hub.downloads())


def test_the_model_directory_comes_from_the_flag_then_the_environment(hub, tmp_path, monkeypatch):
    monkeypatch.setenv("TORCHCHAT_MODELDIR", str(tmp_path / "from-environment"))
    open_model(REPO, model_directory=tmp_path / "from-flag")
    assert [path.name for path in tmp_path.iterdir()] == ["from-flag"]
    open_model(REPO)
    assert list((tmp_path / "from-environment").rglob("*.safetensors"))


def test_a_model_directory_that_cannot_be_written_is_explained(hub, tmp_path):
    (tmp_path / "file").touch()
    with pytest.raises(TorchchatError, match="--model-directory"):
        open_model(REPO, model_directory=tmp_path / "file")


def test_models_in_the_older_cache_are_found(hub, folder, tmp_path):
    shutil.copytree(folder, tmp_path / ".torchchat" / "model-cache" / REPO)
    assert open_model(REPO).name == REPO
    assert hub.requests == []


def test_pickles_are_downloaded_when_there_are_no_safetensors(hub, folder):
    tensors = {name: t for file in folder.glob("*.safetensors") for name, t in load_file(file).items()}
    torch.save(tensors, pickle := io.BytesIO())
    hub.files = {name: body for name, body in hub.files.items() if "safetensors" not in name}
    hub.files["pytorch_model.bin"] = pickle.getvalue()
    head = open_model(REPO).weights.load("lm_head.weight", torch.device("cpu"))
    assert torch.equal(head, tensors["lm_head.weight"])


@pytest.fixture
def cli(hub, capsys):
    def run(*argv, status=0):
        assert main(list(map(str, argv))) == status
        output = capsys.readouterr()
        return output.err if status else output.out

    return run


def listed(cli, name, *flags):
    """The words after the model's name in `list`."""
    rows = {line.split()[0]: line.split()[1:] for line in cli("list", *flags).splitlines()}
    return rows.get(name)


def test_a_model_is_downloaded_listed_found_and_removed_with_the_hub_down(hub, cli, folder, tmp_path):
    assert "not downloaded. Run `torchchat download" in cli("where", REPO, status=2)
    assert listed(cli, REPO) is None and listed(cli, "Qwen/Qwen3-8B") == ["qwen3-8b"]
    for name in REPO, "owner/fork":  # at the same commit
        cli("download", name)
    assert hub.downloads() == {file.name for file in folder.iterdir()}
    hub.stop()

    place = cli("where", REPO)
    assert place.count("\n") == 1 and place in cli("download", REPO)
    assert open_model(place.strip()).config == open_model(str(folder)).config
    size = sum(file.stat().st_size for file in folder.iterdir())
    assert listed(cli, REPO) == ["yes", f"{size / 1e3:.1f}", "kB"]
    cli("remove", REPO)
    assert [path.name for path in (tmp_path / "cache").glob("models--*")] == ["models--owner--fork"]
    assert open_model("owner/fork").name == "owner/fork"
    assert "not downloaded" in cli("remove", REPO, status=2)


@pytest.mark.parametrize("then", ["download", "remove"])
def test_a_download_cut_at_half_is_incomplete_until_finished_or_removed(hub, cli, tmp_path, then):
    hub.cut = shard = sorted(name for name in hub.files if name.endswith(".safetensors"))[-2]
    cli("download", REPO, status=2)
    assert listed(cli, REPO)[0] == "incomplete"
    assert "only partly downloaded" in cli("where", REPO, status=2)
    hub.failures.clear()
    hub.requests.clear()
    cli(then, REPO)
    if then == "download":
        assert listed(cli, REPO)[0] == "yes" and len(hub.downloads()) == 2
        assert downloaded(cli, REPO, shard) == hub.files[shard] and hub.sent[shard] == len(hub.files[shard])
    else:
        assert listed(cli, REPO) is None and not list((tmp_path / "cache").glob("models--*"))


def downloaded(cli, model, name):
    return (Path(cli("where", model).strip()) / name).read_bytes()


@pytest.fixture
def shard(hub):
    hub.cut = max(name for name in hub.files if name.endswith(".safetensors"))
    return hub.cut


def test_a_dropped_connection_goes_on_in_the_same_run(hub, cli, shard):
    hub.after_cut = None
    cli("download", REPO)
    assert downloaded(cli, REPO, shard) == hub.files[shard] and hub.sent[shard] == len(hub.files[shard])


@pytest.mark.parametrize("fault", ["the half is damaged", "the mirror ignores ranges"])
def test_a_half_that_cannot_be_used_is_downloaded_again(hub, cli, shard, tmp_path, fault):
    cli("download", REPO, status=2)
    hub.failures.clear()
    (half,) = tmp_path.rglob("*.incomplete")
    if fault == "the half is damaged":
        half.write_bytes(bytes(half.stat().st_size))
    else:
        hub.honours_ranges = False
    cli("download", REPO)
    assert downloaded(cli, REPO, shard) == hub.files[shard] and not half.exists()


def test_the_hubs_storage_gets_the_range_and_not_the_token(hub, cli, shard):
    hub.cut, hub.storage = None, Hub(hub.files)
    hub.storage.cut, hub.storage.after_cut = shard, None
    try:
        cli("download", REPO, "--hf-token", TOKEN)
    finally:
        hub.storage.stop()
    assert downloaded(cli, REPO, shard) == hub.files[shard]
    assert hub.storage.sent[shard] == len(hub.files[shard])
    assert {token for _, _, token in hub.storage.requests} == {None}


def test_asking_for_the_clients_fast_transfer_leaves_the_file_to_it(hub, cli, shard, tmp_path, monkeypatch):
    monkeypatch.setattr(constants, "HF_XET_HIGH_PERFORMANCE", True)
    hub.cut = None
    cli("download", REPO)
    assert downloaded(cli, REPO, shard) == hub.files[shard] and not list(tmp_path.rglob("*.torchchat.*"))


def test_a_stories_model_resumes_too(hub, cli):
    hub.files, hub.cut = {"stories15M.pt": b"0123456789", "tokenizer.model": b"pieces"}, "stories15M.pt"
    cli("download", "stories15M", status=2)
    hub.failures.clear()
    cli("download", "stories15M")
    assert downloaded(cli, "stories15M", "stories15M.pt") == b"0123456789" and hub.sent["stories15M.pt"] == 10


def test_each_stories_model_is_fetched_and_removed_alone(hub, cli, tmp_path):
    hub.files = {"stories15M.pt": b"15", "stories42M.pt": b"42", "tokenizer.model": b"pieces"}
    cli("download", "STORIES15m")
    assert hub.downloads() == {"stories15M.pt", "tokenizer.model"}
    cli("download", "stories42M")
    assert cli("where", "stories15M") == f"{tmp_path}/.torchchat/model-cache/stories15M\n"
    cli("remove", "stories15M")
    assert listed(cli, "stories15M") == ["stories15m"] and listed(cli, "stories42M")[1] == "yes"
    (own := tmp_path / ".torchchat/model-cache/stories42M/model.so").write_text("mine")
    cli("remove", "stories42M")
    assert list(own.parent.iterdir()) == [own]


@pytest.mark.parametrize(
    ("alias", "file"), [("qwen3-8b", "Qwen/Qwen3-8B/notes.txt"), ("stories15M", "stories15M/stories15M.pt")]
)
def test_remove_keeps_what_a_user_put_where_a_download_would_go(cli, tmp_path, alias, file):
    (own := tmp_path / "models" / file).parent.mkdir(parents=True)
    own.write_text("mine")
    assert "never deletes" in cli("remove", alias, "--model-directory", tmp_path / "models", status=2)
    assert own.read_text() == "mine"


def test_remove_never_deletes_a_users_own_folder(cli, folder, tmp_path):
    directory = tmp_path / "models"
    own = shutil.copytree(folder, directory / REPO)
    (directory / "Qwen").mkdir()
    (directory / "Qwen" / "Qwen3-8B").symlink_to(own)
    (directory / "google").symlink_to(own.parent)
    other = shutil.copytree(folder, own.with_name("gemma-3-4b-it"))
    assert listed(cli, REPO, "--model-directory", directory)[0] == "yes"
    assert cli("where", own) == f"{own}\n"
    for name in own, REPO, "qwen3-8b", "gemma3-4b":
        assert "never deletes" in cli("remove", name, "--model-directory", directory, status=2)
    for name in "", "..", "owner/..", "owner":
        cli("remove", name, "--model-directory", directory, status=2)
    assert len(list(own.iterdir())) == len(list(other.iterdir())) == len(list(folder.iterdir()))


def test_list_leaves_out_other_kinds_of_model_in_the_shared_cache(hub, cli):
    hub.files["config.json"] = b'{"model_type": "bert"}'
    assert "bert" in cli("download", REPO, status=2)
    assert listed(cli, REPO) is None
