"""A CSV of file names and labels, as people save it."""

from pathlib import Path

import pytest
from PIL import Image

from muonbench import MuonbenchError
from muonbench.data.catalog import open_split
from muonbench.formats.manifest import Preprocessing

TABLE = "file,label\nimg/a.png,1\nimg/b é.png,0\nimg/c.png,2\n"
LABELS = {"img/a.png": 1, "img/b é.png": 0, "img/c.png": 2}


def read(text, split="test", class_names=None):
    Path("data/img").mkdir(parents=True, exist_ok=True)
    for name in LABELS:
        Image.new("L", (4, 4)).save(Path("data", name))
    Path("data/labels.CSV").write_bytes(text.encode())
    images = open_split("data/labels.CSV", None, split, Preprocessing(shape=(1, 4, 4)), class_names).images
    return dict(zip(images.names, images.labels.tolist(), strict=True))


@pytest.mark.parametrize(
    "text",
    [
        *(TABLE.replace(",", separator) for separator in (",", ";", "\t", "|", " , ")),
        "\ufeff" + TABLE.replace("\n", "\r\n"),
        "\n" + TABLE.replace("\n", "\n,\n\n"),
        "Test images, spring 2024\nMade by: QA\n\n" + TABLE,
        "sep=;\n" + TABLE.replace(",", ";"),
        TABLE.replace("file,label", "File Name,LABEL"),
        TABLE.partition("\n")[2],
        TABLE.replace("img/", "img\\"),
        TABLE.replace("img/", "").replace(".png", ""),
        TABLE.replace(".png", ".PNG"),
        TABLE.replace(",1", ",1.000000000000000000e+00").replace(",0", ",0E+00"),
        TABLE.replace(",1", ",1.0") + "./img/c.png,2",
        ',class_name,"path",class_index\n0,x,"img/a.png",1\n1,y,img/b é.png,0\n2,z,img/c.png,2',
        TABLE.replace(",1", ",cat").replace(",0", ",bird").replace(",2", ",dog"),
    ],
)
def test_each_way_of_saving_it_gives_the_same_labels(text):
    assert read(text) == LABELS


def test_names_follow_the_models_classes_and_a_split_column_is_honoured():
    text = "file,label,split\nimg/a.png,Dog,train\nimg/c.png,cat,Test\nimg/b é.png,dog,test"
    assert read(text, "test", ["dog", "cat"]) == {"img/c.png": 1, "img/b é.png": 0}
    assert read(text, "train", ["dog", "cat"]) == {"img/a.png": 0}


@pytest.mark.parametrize(
    ("text", "cause"),
    [
        (TABLE + "img/d.png,1", "line 5: 'img/d.png' is not a file"),
        (TABLE + "img/a.png,0", "line 5.*another label"),
        (TABLE.replace(",0", ","), "line 3 has no label"),
        (TABLE.replace(",0", ",N/A"), "mixes numbers with names"),
        (TABLE.replace(",0", ",-1"), "labels start at 0"),
        *(
            (f"file,label\nimg/a.png,cat\nimg/c.png,{slip}", "in two ways")
            for slip in ("Cat", "cat.", "ｃａｔ", "cat\0")
        ),
        ("file,label,split\nimg/a.png,0,test\nimg/c.png,1,tset", "line 3 has the split 'tset'"),
        ("file,label,split\nimg/a.png,0,test\nTotal,6,", "line 3 has the split ''"),
        ("a,b,c\n1,2,3", "needs a header such as"),
        ("file,label\n", "no rows"),
    ],
)
def test_an_ambiguous_table_is_refused_by_its_cause(text, cause):
    with pytest.raises(MuonbenchError, match=cause):
        read(text)
