"""Reading and checking a request's images."""

import asyncio
import hashlib
import hmac
from collections.abc import Callable, Mapping, Sequence
from functools import lru_cache
from typing import Any

from octavo_api.errors import ContextLengthError, InvalidRequestError
from octavo_api.images import sources
from octavo_api.images.layouts import LAYOUTS
from octavo_api.settings import TextSettings
from octavo_api.text.prompt_images import Layouts, Picture, PromptImages
from octavo_api.text.templates.image_parts import IMAGE_PART
from octavo_api.text.tokenization.tokenizer import Tokenizer
from octavo_api.threads import check_wanted, off_loop
from octavo_runtime.errors import StartupError, first_line
from octavo_runtime.image_processor import ImageProcessor
from octavo_runtime.images import ImageError, decode
from octavo_runtime.model_files import ModelFiles

MAX_BYTES = 48 << 20  # of a request's files together, which go to an engine in one message
_REMEMBERED = 4096  # layouts, so that a conversation's images are decoded in its first turn only
_PART_TYPES = ("image_url", "input_image", "image", "image_pil")


class ImageReader:
    def __init__(self, files: ModelFiles, tokenizer: Tokenizer, settings: TextSettings) -> None:
        processor = ImageProcessor.open(files, settings)
        self.settings_hash = processor.settings_hash
        self._max_images = settings.max_images
        self._fetcher = sources.Fetcher(settings.allowed_media_domains)
        try:
            config = files.config() or {}
            self._layouts: Layouts = LAYOUTS[processor.kind](processor.transformers, config, tokenizer.transformers)
            self._layouts.of(width=640, height=480)
            self._token_id = tokenizer.added_tokens()[self._layouts.token]
        except Exception as error:  # transformers checks few of its settings by name
            problem = f"the tokenizer or the image processor cannot lay out an image ({first_line(error)})"
            raise StartupError(f"{problem}: check --mm-processor-kwargs, or use --language-model-only") from None
        self._layout_of_size = lru_cache(maxsize=_REMEMBERED)(lambda _salt, size: self._layouts.of(*size))
        self._sizes: dict[bytes, tuple[int, int]] = {}  # by digest, oldest first. Only the images' thread uses it.

    async def read(
        self,
        given: Sequence[object],
        field: str,
        max_tokens: int,
        reserve: Callable[[int], None] | None = None,
        salt: bytes = b"",
    ) -> PromptImages:
        """`reserve` is told of the bytes that are fetched, and may refuse them.

        `salt` enters the digests, by which every cache knows an image, here and in the replicas.
        """
        if len(given) > self._max_images:
            problem = f"it has {len(given)} images, and the most is {self._max_images} (--limit-mm-per-prompt)"
            raise InvalidRequestError(field, problem)
        deadline = asyncio.get_running_loop().time() + sources.FETCH_SECONDS
        num_bytes = 0
        num_tokens = 0

        def count(size: int) -> None:
            nonlocal num_bytes
            num_bytes += size
            if num_bytes > MAX_BYTES:
                raise ImageError(f"takes the request's images past {MAX_BYTES} bytes")
            if reserve:
                reserve(size)

        files = []
        pictures = []
        number = 0
        try:
            for number, source in enumerate(given, start=1):  # noqa: B007 (the error names it)
                if sources.is_remote(source):
                    files.append(await self._fetcher.fetch(str(source), deadline, count))
                else:
                    files.append(await off_loop("texts", sources.file_of, source))
                    count(len(files[-1]))
            for number, data in enumerate(files, start=1):
                pictures.append(await off_loop("images", self._picture, data, salt))
                num_tokens += pictures[-1].layout.num_runs * pictures[-1].layout.run_length
                if num_tokens >= max_tokens:
                    problem = f"image {number} brings the images to {num_tokens} tokens, and this model's"
                    raise ContextLengthError(field, f"{problem} maximum context length is {max_tokens} tokens")
        except ImageError as error:
            raise InvalidRequestError(field, f"image {number} {error}") from None
        except InvalidRequestError:
            raise
        except (OSError, TypeError, ValueError) as error:  # a malformed URL, or a shape that the processor refuses
            raise InvalidRequestError(field, f"image {number} cannot be used: {first_line(error)}") from None
        return PromptImages(pictures=pictures, layouts=self._layouts, token_id=self._token_id, field=field)

    def _picture(self, data: bytes, salt: bytes) -> Picture:
        digest = hmac.digest(salt, data, "sha256") if salt else hashlib.sha256(data).digest()
        size = self._sizes.pop(digest, None) or decode(data, on_read=check_wanted).size
        self._sizes[digest] = size
        if len(self._sizes) > _REMEMBERED:
            del self._sizes[next(iter(self._sizes))]
        return Picture(data=data, digest=digest, layout=self._layout_of_size(salt, size))


def take_images(messages: Sequence[Any]) -> tuple[list[Any], list[object]]:
    """The messages with a bare part for each image, and the images' sources. What is malformed is left for later."""
    found: list[object] = []

    def bare(part: object) -> object:
        if isinstance(part, Mapping) and part.get("type", "image_url" if "image_url" in part else "") in _PART_TYPES:
            found.append(_source_of(part))
            return IMAGE_PART
        return part

    def without(message: Any) -> Any:
        content = message.get("content") if isinstance(message, Mapping) else None
        return {**message, "content": list(map(bare, content))} if isinstance(content, list) else message

    return list(map(without, messages)), found


def _source_of(part: Mapping[str, Any]) -> object:
    """From OpenAI's two forms, Anthropic's, vLLM's and transformers'."""
    match part:
        case {"image_url": {"url": str(url)} | str(url)} | {"source": {"type": "url", "url": str(url)}}:
            return url
        case {"source": {"type": "base64", "data": str(data)}}:
            return f"data:;base64,{data}"
        case {"image_pil": image} | {"image": image} | {"url": image} if image is not None:
            return image
    raise InvalidRequestError("messages", "an image part needs a URL or base64 data; Octavo stores no files")
