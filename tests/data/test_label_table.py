"""A CSV of file names and labels, as people save it."""

from pathlib import Path

import pytest
from PIL import Image

from muonbench import MuonbenchError
from muonbench.data.catalog import open_split
from muonbench.formats.manifest import Preprocessing
from tests.toys import image_folder

TABLE = "file,label\nimg/a.png,1\nimg/b é.png,0\nimg/c.png,2\n"
LABELS = {"img/a.png": 1, "img/b é.png": 0, "img/c.png": 2}


def read(text, part="test", class_names=None, **columns):
    Path("data/img").mkdir(parents=True, exist_ok=True)
    for name in LABELS:
        Image.new("L", (4, 4)).save(Path("data", name))
    Path("data/labels.CSV").write_bytes(text.encode())
    images = open_split("data/labels.CSV", None, part, Preprocessing(shape=(1, 4, 4)), class_names, columns).images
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
        "filename, ant, bee, cat\nimg/a.png,0,1,0\nimg/b é.png,1,0,0\nimg/c.png,0,0,1",
        'file,label,note\nimg/a.png,1,"two\nlines"\nimg/b é.png,0,"a, b, c"\nimg/c.png,2,5" wide',
    ],
)
def test_each_way_of_saving_it_gives_the_same_labels(text):
    assert read(text) == LABELS


@pytest.mark.parametrize(
    ("text", "columns"),
    [
        ("a,1\nb é,0\nc,2", {}),
        ("1,img/a.png\n0,img/b é.png\n2,img/c.png", {}),
        ('img/a.png 1\n"img/b é.png"  0\n img/c.png 2', {}),
        ("Spring 2024\n\nimg/a.png;1\nimg/b é.png;0\nimg/c.png;2", {}),
        ("Spring 2024,\n,\na,1\nimg/b é.png,0\nimg/c.png,2", {}),
        ('#Image CLASS-ID X\n#ID: 1:3 Class ids\na 1 0\n"b é" 0 0\nc 2 0', {}),
        ('# Made in spring\na 1\n"b é" 0\nc 2', {}),
        ('"path" "label"\n"1" "img/a.png" 1\n"2" "img/b é.png" 0\n"3" "img/c.png" 2', {}),
        ('3\nOld Kind Big\nimg/a.png 0 1 0\n"img/b é.png" 0 0 0\nimg/c.png 0 2 0', {"label": "Kind"}),
        ("/content/img/a.png,1\nC:\\data\\img\\b é.png,0\n/content/img/c.png,2", {}),
        ("img/a.png,1,test\nimg/b é.png,0,test\nimg/c.png,2,test", {}),
        ("img/a.png,1,x\nimg/b é.png,0,id\nimg/c.png,2,image", {"label": "2"}),
        ("img/a.png,1,x\nimg/b é.png,0,y\nimg/c.png,2,z", {"file": "img/a.png", "label": "column 2"}),
        ("a\tcat\t7\nb é\tbird\t7\nc\tdog\t7", {"file": "a", "label": "cat"}),
        ("0,1\nimg/a.png,1\nimg/b é.png,0\nimg/c.png,2", {"file": "0", "label": "1"}),
    ],
)
def test_every_row_counts_without_a_header_or_under_an_unusual_one(text, columns):
    assert read(text, **columns) == LABELS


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
            for slip in ("Cat", "cat.", "ｃａｔ", "<b>cat</b>&nbsp;")
        ),
        *(
            (f'file,label\nimg/a.png,cat\nimg/c.png,"{slip}"', "line 3 has the label .* line break, tab or other code")
            for slip in ("cat\0", "cat\nor dog", "\x1b[32mcat")
        ),
        ("file,label,split\nimg/a.png,0,test\nimg/c.png,1,tset", "line 3 has the split 'tset'"),
        ("file,label,split\nimg/a.png,0,test\nTotal,6,", "line 3 has the split ''"),
        ("img/a.png,1,7\nimg/c.png,0,7", "no header, and starts column 1 with 'img/a.png', .* label=NUMBER"),
        ("img/d.png,1\nimg/c.png,0", "line 1: 'img/d.png' is not a file"),
        ("file,label\nimg/a.png,**cat**\nimg/c.png,cat\nimg/b é.png,cat", r"line 2 has the label '\*\*cat"),
        ("file,label\nimg/a.png,-1\nimg/c.png,1", "--class-names=-1,1"),
        ("file,label\n/content/other/a.png,1", "is not a file"),
        ("a,b,c\n1,2,3", "needs a header such as"),
        ("file,label\n", "no rows"),
        ("file,label,split\nimg/a.png,0,test\nimg/c.png,1,test.", "line 3 has the split 'test.', and other rows"),
        ('file,label,note\nimg/a.png,0,"blurry\nimg/c.png,1,ok', "line 2: a quote is not closed"),
        ('file,label,note\nimg/a.png,0,"blurry\nimg/b é.png,1,ok\nimg/c.png,1,12"', "line 2: a quote is not closed"),
        ("file,label\nimg/a.png,cat, tabby", "line 2 has more cells"),
        ("file,breed\nimg/a.png,pug", "columns are file, breed. Give --columns label=NAME"),
        ("file,ant,bee\nimg/a.png,1,0\nimg/c.png,1,1", "line 3 has 2 of the classes"),
        (
            "file,label,class\nimg/a.png,0,ant\nimg/b é.png,0,bee\nimg/c.png,1,bee",
            "other labels under label than under class",
        ),
        *(
            (f"file,label,{column}\nimg/a.png,0,{one}\nimg/c.png,1,{other}", f"--columns split={column}:VALUE")
            for column, one, other in (("kfold", 0, 1), ("valid", "yes", "no"), ("Usage", "Training", "PublicTest"))
        ),
    ],
)
def test_an_ambiguous_table_is_refused_by_its_cause(text, cause):
    with pytest.raises(MuonbenchError, match=cause):
        read(text)


@pytest.mark.parametrize(
    ("heading", "train", "test", "given"),
    [
        ("is_valid", "False", "True", {}),
        ("is_training_img", "1", "0", {}),
        ("stage", "TRAIN", "dev", {}),
        ("subset", "training_set", "test_set", {}),
        ("fold", "3", "0", {"split": "Fold:0"}),
        ("valid", "no", "yes", {"split": "valid"}),
    ],
)
def test_a_split_column_under_any_name_is_used(heading, train, test, given):
    text = f"file,label,{heading}\nimg/a.png,0,{train}\nimg/c.png,1,{test}"
    assert (read(text, **given), read(text, "train", **given)) == ({"img/c.png": 1}, {"img/a.png": 0})
    assert len(read(text, split="none")) == 2


def test_names_count_before_indices_when_the_model_has_names():
    assert read("file,label,class_name\nimg/a.png,0,ant\nimg/c.png,1,bee", "test", ["bee", "ant"])["img/a.png"] == 1


def test_columns_go_from_the_model_to_its_record_and_the_output_accounts_for_them(cli):
    rows = [
        f"{path.as_posix()};{path.parent.name};{path.parts[1] == 'test'};x" for path in image_folder("p").rglob("*.png")
    ]
    Path("t.csv").write_text("\n".join(["Pets", "photo;breed;held;note", *rows]))
    flags = ["--arch", "small-cnn", "--optimizer", "sgd", "--norms", "none", "--epochs", 1, "--workers", 0]
    columns = ["--columns", "file=photo,label=breed,split=held:true"]
    said = cli("train", "--dataset", "t.csv", *columns, "--image-size", 8, *flags, "--out", "run").stderr
    assert "the 48 of its 64 rows that held marks" in said and "Not used: note." in said
    assert "t: 16 images" in cli("attack", "run", "--eps", "l2=0.1", "--attack", "race", "--out", "r.json").stderr
    cli("show", "r.json", "--out", "page")
