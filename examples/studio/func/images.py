import io
import logging

from PIL import Image, ImageOps

log = logging.getLogger(__name__)


def thumbnail(data: bytes | bytearray, size: int) -> bytes:
    try:
        image = ImageOps.exif_transpose(Image.open(io.BytesIO(data))).convert("RGBA")
    except (OSError, Image.DecompressionBombError) as error:
        raise ValueError("That is not an image that can be read.") from error
    log.info("Shrinking %d by %d.", *image.size)
    image.thumbnail((size, size))
    png = io.BytesIO()
    image.save(png, "PNG")
    return png.getvalue()
