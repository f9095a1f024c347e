"""Says what the Hub client's errors mean, and what to do about them."""

from huggingface_hub import constants
from huggingface_hub.errors import OfflineModeIsEnabled, RemoteEntryNotFoundError

from torchchat.models.errors import TorchchatError


def _causes(error: BaseException) -> list[BaseException]:
    return [error, *_causes(error.__cause__)] if error.__cause__ else [error]


def http_status(error: Exception) -> int | None:
    """The HTTP status behind an error, which the client often wraps in a cache miss."""
    responses = (getattr(cause, "response", None) for cause in _causes(error))
    return next((response.status_code for response in responses if response is not None), None)


def explain(repo: str, first_file: str, error: Exception) -> TorchchatError:
    status = http_status(error)
    page = f"{constants.ENDPOINT}/{repo}"

    if isinstance(error, RemoteEntryNotFoundError):
        message = f"{repo} has no {first_file}. Name a repository in transformers' layout."
    elif status == 401:  # The Hub also gives this to a visitor who asks for a model that does not exist.
        message = (
            f"The Hub wants you to log in for {repo} (401). Check the name, then run `hf auth login`, "
            "set HF_TOKEN or pass --hf-token."
        )
    elif status == 403:
        message = f"You have no access to {repo} (403). Accept its licence at {page}, then try again."
    elif status == 404:
        message = f"There is no such model as {repo} on the Hub (404), and no such folder. Check the name."
    elif status:
        message = f"The Hub answered {status} for {repo}, which is not cached. Try again later."
    elif any(isinstance(cause, OfflineModeIsEnabled) for cause in _causes(error)):
        message = f"{repo} is not cached, and HF_HUB_OFFLINE keeps torchchat offline. Unset it to download."
    elif isinstance(error, OSError) and error.errno and not isinstance(error, ConnectionError | TimeoutError):
        message = f"Cannot store {repo}: {error}. Make room, or choose another folder with --model-directory."
    else:
        message = (
            f"Cannot download {repo} from {constants.ENDPOINT} ({type(error).__name__}): you may be offline. "
            "Try again when connected. Cached models, folders and --random-weights need no network."
        )
    return TorchchatError(message)
