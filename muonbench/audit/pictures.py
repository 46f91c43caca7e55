"""Images as a page shows them, and as files."""

import base64
import io

from PIL import Image
from torch import Tensor

from muonbench.attacks.eight_bits import rounded

_LOSSLESS_PIXELS = 48 * 48
"""A larger image goes into a page as JPEG, which hides nothing that the eye would see at that size."""
_LONGEST_SIDE = 256
_JPEG_QUALITY = 75
_VEIL = (0.35, 0.55, 0.8)


def _as_pillow(image: Tensor) -> Image.Image:
    """Channels that are no picture's are stacked as rows of grey."""
    pixels = (255 * rounded(image)).round().byte()
    return Image.fromarray((pixels.permute(1, 2, 0) if len(pixels) in (3, 4) else pixels.flatten(0, 1)).numpy())


def dimmed(image: Tensor, mask: Tensor) -> Tensor:
    """In colour, with a blue veil where the mask is False, which shows on a dark image and on a light one alike."""
    colours = image[:3] if len(image) in (3, 4) else image[:1].expand(3, -1, -1)
    return colours.where(mask, 0.3 * colours + 0.7 * image.new_tensor(_VEIL).view(3, 1, 1))


def png(image: Tensor) -> bytes:
    content = io.BytesIO()
    _as_pillow(image).save(content, "png")
    return content.getvalue()


def data_url(image: Tensor) -> str:
    picture = _as_pillow(image)
    content = io.BytesIO()
    if picture.width * picture.height <= _LOSSLESS_PIXELS:
        form = "png"
        picture.save(content, form)
    else:
        form = "jpeg"
        picture.thumbnail((_LONGEST_SIDE, _LONGEST_SIDE))
        picture.convert("RGB").save(content, form, quality=_JPEG_QUALITY)
    return f"data:image/{form};base64,{base64.b64encode(content.getvalue()).decode()}"
