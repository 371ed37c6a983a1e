import pytest

from mmdet_wsal.utils.errors import InputError
from mmdet_wsal.utils.text import decode_text

FRENCH = "image,label\r\na.png,bénin\r\nb.png,malin\r\n"


@pytest.mark.parametrize(
    ("text", "encoding"),
    [
        *((FRENCH, encoding) for encoding in ("utf-8", "utf-8-sig", "utf-16", "utf-16-le", "utf-16-be", "cp1252")),
        ("файл,диагноз\na.png,доброкачественная\n", "cp1251"),
        ("파일,진단\na.png,양성\nb.png,악성\n", "cp949"),
        ("图像,诊断\na.png,良性\nb.png,恶性\n", "gbk"),
        ("", "utf-8"),
    ],
)
def test_decode_text_common_encodings_round_trip(text, encoding):
    assert decode_text(text.encode(encoding)) == text


def test_decode_text_late_non_ascii_character_is_decoded():
    text = "a.png,benign\n" * 20_000 + "b.png,bénin\n"
    assert decode_text(text.encode()) == text


def test_decode_text_binary_data_raises():
    with pytest.raises(InputError, match="binary"):
        decode_text(bytes(range(256)))
