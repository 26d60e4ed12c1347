"""What is read from each kind of document, and what is named as left out."""

import re
import struct
from datetime import date, datetime, time, timedelta
from io import BytesIO

import pptx
import pypdf
import pytest
import xlsxwriter
from openpyxl.styles import Font
from openpyxl.worksheet.table import Table
from PIL import Image
from pptx.chart.data import CategoryChartData
from pptx.enum.chart import XL_CHART_TYPE
from pypdf.annotations import FreeText
from pypdf.generic import DictionaryObject, NameObject, TextStringObject

from aw_runtime.documents.number_formats import as_shown
from aw_runtime.retrieval.documents import read_documents
from aw_runtime.retrieval.passages import OVERLAP, SIZE
from tests.harness.documents import docx, folder_of, paragraph, pdf, saved, xlsx
from tests.runtime.kit import Chat


@pytest.fixture
def read(tmp_path):
    """A file's passages, as pairs of heading and text. It must give no warning."""

    def read(name, content):
        found = read_documents(folder_of(tmp_path / name, {name: content}))
        assert found.warnings == []
        return [(passage.heading, passage.text) for passage in found.passages]

    return read


def test_a_file_as_people_save_it_gives_the_same_passages(tmp_path):
    text = "---\ntitle: 'Guide'\n---\nFirst.\n\n# One #\n\n```sh\n# not a heading\n```\n## Empty\n# Two\nSecond.\n"
    folder_of(
        tmp_path, {"a/x.md": text, "b/x.md": "\ufeff" + text.replace("\n", "\r\n"), "b/.x.md.swp": b"\0"}
    )
    folder_of(tmp_path, {"c/x.md": text.replace("# Two", "\nTwo\n===").replace("---\n", "--- \n")})
    assert read_documents(tmp_path / "c") == read_documents(tmp_path / "a")
    folder_of(tmp_path, {"b/empty.txt": "", "b/logo.png": b"\x89PNG", "b/~$x.md": b"\xff"})
    (tmp_path / "b" / "loop").symlink_to(tmp_path / "b")
    clean, saved = read_documents(tmp_path / "a"), read_documents(tmp_path / "b")
    assert clean == saved
    assert [(passage.heading, passage.text) for passage in clean.passages] == [
        ("Guide", "First."),
        ("Guide > One", "```sh\n# not a heading\n```"),
        ("Guide > One > Empty", "Empty"),
        ("Guide > Two", "Second."),
    ]


def test_a_pdf_has_its_words_joined_and_its_empty_pages_reported(tmp_path):
    found = read_documents(
        folder_of(tmp_path, {"a.pdf": pdf(r"The war-\nranty of 2-\nyear Wi-\nFi", "", "")})
    )
    assert [passage.text for passage in found.passages] == ["The warranty of 2-\nyear Wi-\nFi"]
    assert "2 of its 3 pages have no text" in found.warnings[0]


@pytest.mark.parametrize("form", ["Sentence {} is here. ", "第{}句在这里。", "x{}", "Part {}.\n\n"])
def test_a_long_text_is_cut_with_an_overlap_and_nothing_is_lost(tmp_path, form):
    units = [form.format(number) for number in range(1000, 3000)]
    texts = [p.text for p in read_documents(folder_of(tmp_path, {"a.txt": "".join(units)})).passages]
    assert all(SIZE - 2 * OVERLAP < len(text) <= SIZE for text in texts[:-1])
    assert all(later[:20] in earlier[-OVERLAP:] for earlier, later in zip(texts, texts[1:], strict=False))  # noqa: RUF007
    assert all(any(unit.strip() in text for text in texts) for unit in units)


@pytest.mark.parametrize("encoding", ["utf-8", "utf-16-le", "utf-16-be", "utf-32-le", "utf-32-be"])
def test_text_is_read_by_its_byte_order_mark(read, encoding):
    for name, text in (
        ("a.txt", "Größe"),
        ("a.md", "Größe"),
        ("a.csv", "Größe"),
        ("a.htm", "<meta charset=latin1>Größe"),
    ):
        assert read(name, f"\ufeff{text}\r\n".encode(encoding)) == [(None, "Größe")]


def test_a_page_is_read_in_the_encoding_that_it_declares(read):
    assert read("a.html", '<meta charset="iso-8859-1"><p>15,50 €'.encode("cp1252")) == [(None, "15,50 €")]


def test_a_page_is_read_as_a_browser_shows_it(read):
    page = """<title>Shop</title><style>p {}</style><nav>Home</nav><!-- a note --><script>x()</script>
        <h1>Re<b>turns</b></h1><p>Within
        30&nbsp;days.<p>Was <s>49</s>, now 39<sup>90</sup>.<br><img alt="A lamp" src="data:image/png;base64,AAAA">
        <h2>Steps</h2><ol start=2><li>Pack<li>Send</ol><table><tr><td><h2>Layout</h2>Left<td>Right</table>"""
    assert read("a.html", page + "<font>" * 990 + "Deep") == [
        ("Shop > Returns", "Within 30 days.\n\nWas ~~49~~, now 39^90.\nA lamp"),
        ("Shop > Returns > Steps", "2. Pack\n\n3. Send"),
        ("Shop > Returns > Layout", "Left Right\n\nDeep"),
    ]


ROWS = [["Item", "Net", "Gross"], *([f"Lamp {n}", f"{n},50", f"{n},90"] for n in range(300))]


def joined(between, before="", after="\n", rows=ROWS):
    return "".join(before + between.join(row) + after for row in rows)


def word_table(rows):
    return (
        "<w:tbl>"
        + "".join(f"<w:tr>{''.join(f'<w:tc>{paragraph(c)}</w:tc>' for c in r)}</w:tr>" for r in rows)
        + "</w:tbl>"
    )


def deck_with_table():
    slide = (deck := pptx.Presentation()).slides.add_slide(deck.slide_layouts[6])
    table = slide.shapes.add_table(len(ROWS), 3, 0, 0, 10**6, 10**6).table
    for cell, text in zip(table.iter_cells(), (text for row in ROWS for text in row), strict=True):
        cell.text = text
    return saved(deck)


TABLES = {
    "a.md": lambda: joined(" | ", "| ", " |\n", [ROWS[0], ["---"] * 3, *ROWS[1:]]),
    "html.md": lambda: f"<table>\n{joined('<td>', '<tr><td>')}</table>",
    "a.html": lambda: f"<table>{joined('<td>', '<tr><td>')}</table>",
    "commas.csv": lambda: joined('","', '"', '"\r\n'),
    "semicolons.csv": lambda: joined(";"),
    "bars.csv": lambda: joined("|"),
    "tabs.csv": lambda: joined("\t"),
    "named.csv": lambda: "sep=^\n" + joined("^"),
    "titled.csv": lambda: "Prices, 2024;;\nAs of;May;\n;;\n" + joined(";", after="\n\n"),
    "a.tsv": lambda: joined("\t"),
    "a.xlsx": lambda: xlsx(["Prices"], [], *ROWS),
    "a.docx": lambda: docx(word_table(ROWS)),
    "a.pptx": deck_with_table,
}


@pytest.mark.parametrize("name", TABLES)
def test_each_row_of_a_table_has_its_columns_names(read, name):
    lines = [line for _, text in read(name, TABLES[name]()) for line in text.splitlines() if "Lamp" in line]
    assert lines == [f"Item: {item}; Net: {net}; Gross: {gross}" for item, net, gross in ROWS[1:]]


@pytest.mark.parametrize(
    ("content", "last"),
    [
        ("Name,Lamp\nPrice,39.90\nColour,red", "Colour | red"),
        ("sku,price\nA,1.50\nB,2.50", "sku: B; price: 2.50"),
        ("Item,2023,2024\nLamp,5,6", "Item: Lamp; 2023: 5; 2024: 6"),
        ("Desk,3,4\nLamp,,6", "Lamp |  | 6"),
        ("Item,Net,Gross\nLamp,5,6\n\nSofa,blue,sold out\nDesk,3,4", "Desk | 3 | 4"),
        ("Item,Net,Gross\nLamp,5,6\nSofa,on request,on request\nDesk,3,4", "Item: Desk; Net: 3; Gross: 4"),
        ("Item,Net,Gross\nLamp,5,6\nZone,Days,Fee\nEU,3,4", "EU | 3 | 4"),
        ("Standard,3-5 days,Free\nExpress,1 day,9.90 EUR", "Express | 1 day | 9.90 EUR"),
        ("Day,Hours,Hours\nMon,early,late\nTue,noon,late", "Day: Tue; Hours: noon; Hours: late"),
        (",Net,Gross\nLamp,5,6", "Lamp; Net: 5; Gross: 6"),
        ('Item\tSize\tFee\nTV\t"55\t1\nDesk\t9\t2\nScreen\t24"\t3', 'Item: Screen; Size: 24"; Fee: 3'),
        ('Item,Size,Note\nScreen,24",a\nLamp,5,"b\nc"', "Item: Lamp; Size: 5; Note: b c"),
    ],
)
def test_a_first_row_names_the_columns_only_if_it_is_a_header(read, content, last):
    assert read("a.csv", content)[0][1].splitlines()[-1] == last


def test_a_row_that_may_be_a_header_and_a_groups_name_are_in_each_passage(read):
    rows = [["Zone", "1 kg", "2 kg"], ["Europe", "", ""], *([f"Town {n}", "5", "6"] for n in range(300))]
    texts = [text for _, text in read("a.csv", joined(",", rows=rows))]
    assert (len(texts), all(text.startswith("Zone | 1 kg | 2 kg\nEurope\nTown") for text in texts)) == (
        4,
        True,
    )


def test_merged_cells_apply_to_all_that_they_cover(read):
    def merge(sheet):
        for area in ("A1:A2", "B1:C1", "A3:A4"):
            sheet.merge_cells(area)

    page = "<table><tr><th rowspan=2>Zone<th colspan=2>Fee<tr><th>net<th>gross"
    page += "<tr><td rowspan=2>EU<td>1<td>2<tr><td>3<td>4"
    book = xlsx(["Zone", "Fee"], [None, "net", "gross"], ["EU", 1, 2], [None, 3, 4], edit=merge)
    for name, content in (("a.html", page), ("a.xlsx", book)):
        assert read(name, content)[0][1].splitlines()[-1] == "Zone: EU; Fee net: 3; Fee gross: 4"


def test_a_workbook_is_read_as_a_person_sees_it(read):
    def edit(sheet):
        sheet["B2"].number_format, sheet["XFD1048576"] = '#,##0.00 "EUR"', "The end"
        sheet.column_dimensions["D"].hidden = sheet.row_dimensions[3].hidden = True
        sheet.parent.create_sheet("Terms").append(["Thirty days"])
        (margins := sheet.parent.create_sheet("Margins")).append(["Secret"])
        margins.sheet_state = "hidden"

    book = xlsx(
        ["Item", "Price", "From", "Cost"], ["Lamp", 1039.9, date(2024, 3, 4), 7], ["Old", 1], edit=edit
    )
    assert read("a.xlsx", book) == [
        ("Prices", "Item | Price | From\nItem: Lamp; Price: 1,039.90 EUR; From: 2024-03-04\nThe end"),
        ("Terms", "Thirty days"),
    ]


@pytest.mark.parametrize(
    ("value", "number_format", "shown"),
    [
        (0.1 + 0.2, "General", "0.3"),
        (4012345678901, "General", "4012345678901"),
        (100.0, "General", "100"),
        (0.19, "0%", "19%"),
        (0.075, "0.00%", "7.50%"),
        (19, '0"%"', "19%"),
        (2.675, "0.00", "2.68"),
        (0.5, "#.##", "0.5"),
        (1234, "00000", "01234"),
        (5551234, "000\\-0000", "555-1234"),
        (1234567, '#,##0.0,, "m"', "1.2 m"),
        (39.9, "#,##0.00\\ [$€-407]", "39.90 €"),
        (-5, '"$"#,##0.00', "-$5.00"),
        (-5, '"$"#,##0.00_);[Red]\\("$"#,##0.00\\)', "($5.00)"),
        (0, '_($* #,##0.00_);_($* (#,##0.00);_($* "-"??_);_(@_)', "$-"),
        (12, 'General" kg"', "12 kg"),
        (-3, "#,##0.00;[Red]#,##0.00", "-3.00"),
        (0.19, "[>=1]0.0;0%", "19%"),
        (datetime(2024, 3, 4), "dddd", "2024-03-04 (Monday)"),
        (1.5, "# ?/?", "1.5"),
        (12345.0, "0.00E+00", "12345"),
        (True, "General", "TRUE"),
        (datetime(2024, 3, 4, 9, 30), "dd/mm/yyyy", "2024-03-04"),
        (datetime(2024, 3, 4, 9, 30), "m/d/yy h:mm", "2024-03-04 09:30"),
        (datetime(2024, 3, 1), "mmm-yy", "2024-03"),
        (time(9, 30), "h:mm", "09:30"),
        (timedelta(hours=26, minutes=5), "[h]:mm", "26:05"),
    ],
)
def test_a_value_is_written_as_its_format_shows_it(value, number_format, shown):
    assert as_shown(value, number_format) == shown


def test_a_word_document_has_its_headings_and_footer_and_no_deleted_or_hidden_text(read):
    edited = (
        "<w:p><w:del><w:r><w:delText>14</w:delText></w:r></w:del><w:ins><w:r><w:t>30</w:t></w:r></w:ins>"
        "<w:r><w:rPr><w:vanish/></w:rPr><w:t>Secret</w:t></w:r></w:p>"
    )
    body = paragraph("Returns", "Heading1") + paragraph("Days", "Heading2") + edited
    assert read("a.docx", docx(body, footer=paragraph("Call 555"))) == [("Returns > Days", "30\nCall 555")]


def test_a_slide_is_a_source_with_its_groups_chart_and_notes(tmp_path):
    deck = pptx.Presentation()
    hidden, slide = (deck.slides.add_slide(deck.slide_layouts[5]) for _ in range(2))
    hidden.shapes.title.text, slide.shapes.title.text = "Draft", "Fees"
    hidden.element.set("show", "0")
    slide.shapes.add_group_shape().shapes.add_textbox(0, 0, 9, 9).text = "In a group"
    (data := CategoryChartData()).categories = ["EU", "US"]
    data.add_series("Fee", [4.9, 12])
    slide.shapes.add_chart(XL_CHART_TYPE.PIE, 0, 99, 9, 9, data)
    slide.notes_slide.notes_text_frame.text = "A note"
    [passage] = read_documents(folder_of(tmp_path, {"a.pptx": saved(deck)})).passages
    assert (passage.page, passage.heading, passage.text) == (
        2,
        "Fees",
        "In a group\nFee: EU: 4.9; US: 12\nA note",
    )


@pytest.mark.parametrize(
    "front", ["---\ntitle: Lamp\nprice: 39.90 EUR\n---", '+++\ntitle = "Lamp"\nprice: 39.90 EUR\n+++']
)
def test_markdown_keeps_its_front_matter_and_loses_its_inline_pictures(read, front):
    picture = "data:image/png;base64," + "iVBORw0K" * 5000 + "=="
    text = f'{front}\nSee ![the plug]({picture}) or <img src="{picture}"> here.'
    assert read("a.md", text) == [("Lamp", 'price: 39.90 EUR\nSee ![the plug]() or <img src=""> here.')]


def test_a_pdf_has_its_forms_values_and_its_bold_letters_once(read):
    writer = pypdf.PdfWriter(clone_from=BytesIO(pdf(r"BBOOLLDD  FFEEEE\n1100\nName")))
    for name, value in (("customer", TextStringObject("Ann")), ("express", NameObject("/Yes"))):
        field = {"/Subtype": NameObject("/Widget"), "/T": TextStringObject(name), "/V": value}
        writer.add_annotation(0, DictionaryObject({NameObject(key): each for key, each in field.items()}))
    writer.add_annotation(0, FreeText(text="Paid", rect=(0, 0, 9, 9)))
    writer.write(file := BytesIO())
    assert read("a.pdf", file.getvalue()) == [
        (None, "BOLD FEE\n1100\nName\ncustomer: Ann\nexpress: Yes\nPaid")
    ]


def locked():
    (writer := pypdf.PdfWriter(clone_from=BytesIO(pdf("Hello")))).encrypt("secret", algorithm="AES-256")
    writer.write(file := BytesIO())
    return file.getvalue()


def never_calculated():
    """XlsxWriter stores 0 for each formula."""
    with xlsxwriter.Workbook(file := BytesIO()) as book:
        book.add_worksheet().write_row(0, 0, ["Sum", "=1+1"])
    return file.getvalue()


def with_a_scanned_page():
    Image.new("1", (8, 8)).save(scan := BytesIO(), "PDF")
    (writer := pypdf.PdfWriter(clone_from=BytesIO(pdf("Hello")))).append(scan)
    writer.write(file := BytesIO())
    return file.getvalue()


def understated(archive):
    """Its directory says that its first member unpacks to 100 bytes."""
    place = archive.index(b"PK\1\2") + 24
    return archive[:place] + struct.pack("<I", 100) + archive[place + 4 :]


async def test_each_file_that_is_left_out_is_named_and_the_agent_answers_from_the_rest(tmp_path):
    codes, huge = r"7KH\003IHH\003LV\003WHQ\003HXURV", docx(" " * 65 * 2**20)
    files = {
        "old.txt": ("café".encode("cp1252"), "not UTF-8"),
        "binary.txt": (b"abcd\0\1", "NUL bytes"),
        "cut.pdf": (pdf("Hello")[:60], "may be damaged"),
        "scan.pdf": (pdf(""), "it has no text"),
        "locked.pdf": (locked(), "needs a password"),
        "codes.pdf": (pdf(codes), "doesn't come out as words"),
        "signs.pdf": (pdf("!#$%&*+ ,-#$. /!0#% &*!+,-$ #%!&"), "doesn't come out as words"),
        "partly.pdf": (pdf("Hello", codes), "page 2 doesn't come out as words"),
        "locked.xlsx": (b"\xd0\xcf\x11\xe0" + bytes(99), "needs a password"),
        "formulas.xlsx": (xlsx(["Sum", "=1+1"]), "no stored value"),
        "placeholder.xlsx": (never_calculated(), "no stored value"),
        "tags.html": ("<p>" * 4_000_001, "over 4,000,000 tags"),
        "deep.html": ("<table>" + "<tr><td><font>a" * 5000, "nested over 1,000 deep"),
        "one-scan.pdf": (with_a_scanned_page(), "page 2 is only a picture"),
        "cut.docx": (docx("")[:60], "may be damaged"),
        "empty.docx": (docx(""), "it has no text"),
        "huge.docx": (huge, "unpacks to over 64 MiB"),
        "understated.docx": (understated(huge), "unpacks to over 64 MiB"),
        "open.csv": ('a,b\n"c,d\ne,f\ng\n', "row 2 is never closed"),
        **{f"{n}.odt": (b"PK", "save it as") for n in range(7)},
    }
    folder_of(tmp_path, {name: content for name, (content, _) in files.items()} | {"a.md": "The fee is 5."})
    (tmp_path / "gone.md").symlink_to("nowhere")
    with pytest.warns() as warned:
        chat = Chat(["ok"], knowledge={"path": tmp_path})
    said = dict(
        re.search(r"([^/]+?): (.*)", str(each.message).partition(str(tmp_path))[2]).groups()
        for each in warned
    )
    causes = {name: cause for name, (_, cause) in files.items()} | {"gone.md": "No such file"}
    assert {name: causes[name] if causes[name] in text else text for name, text in said.items()} == causes
    assert (await chat.send("Which fee? TXLFN IHH")).sources == [{"source": "a.md"}]


@pytest.mark.parametrize(
    ("text", "is_words"),
    [
        ("12/03/2024 14/03/2024 36/38/40/42/44", True),
        ("Returns . . . . . . . . 5 Fees ................ 7", True),
        ("T h e f e e i s t e n " * 20, False),
        ("Thefeeisteneurosforeachparcel" * 20, False),
        ("/g12/g7/g33/g3 /g12/g8/g1/g41", False),
    ],
)
def test_a_pdf_is_indexed_only_if_its_text_is_words(tmp_path, text, is_words):
    found = read_documents(folder_of(tmp_path, {"a.pdf": pdf(text)}))
    assert (bool(found.passages), bool(found.warnings)) == (is_words, not is_words)


@pytest.mark.parametrize("how", ["filter", "fold"])
def test_rows_that_are_only_filtered_or_folded_up_are_read(read, how):
    def edit(sheet):
        sheet.row_dimensions.group(2, 2, outline_level=int(how == "fold"), hidden=True)
        if how == "filter":
            sheet.auto_filter.ref = "A1:A3"
            sheet.auto_filter.add_filter_column(0, ["Desk"])

    assert read("a.xlsx", xlsx(["Item"], ["Lamp"], ["Desk"], edit=edit)) == [("Prices", "Item\nLamp\nDesk")]


def test_a_page_with_no_body_tag_keeps_its_text(read):
    assert read("a.html", "<title>Shop</title><main>Open daily</main>") == [("Shop", "Open daily")]


@pytest.mark.parametrize(
    ("top", "context"),
    [
        ("Customer,Acme,\nCurrency,EUR,\nItem,Net,Gross\n", "Item | Net | Gross"),
        ("Item,Price,\n,net,gross\n", "Item | Price\n | net | gross"),
        ("Zone,Days,Fee\nEU,3,4\n\nItem,Net,Gross\n", "Item | Net | Gross"),
    ],
)
def test_each_passage_has_the_rows_that_may_be_its_header(read, top, context):
    texts = [text for _, text in read("a.csv", top + "".join(f"Lamp {n},5,6\n" for n in range(300)))]
    assert (len(texts) > 2, [text for text in texts if f"{context}\nLamp" not in text]) == (True, [])


@pytest.mark.parametrize(
    ("name", "content", "text"),
    [
        ("a.html", '<span class="whole">19</span><span class="cents">99</span>', "19 99"),
        ("a.html", "<span lang=de>1</span><span>00</span> 39<sup><b>9</b>0</sup>", "100 39^90"),
        ("a.html", '<b style="text-decoration: line-through">49</b> 39', "~~49~~ 39"),
        (
            "a.html",
            '<b hidden>29</b><b style="display: none">19</b>39<div class=answer hidden>Yes',
            "39\nYes",
        ),
        ("a.html", 'A <i aria-label="Yes"></i> B <svg><title>No</title><text>x</text></svg>', "A Yes B No"),
        (
            "a.html",
            "<input type=checkbox checked>Refund <input value=5><input type=hidden value=x>",
            "[x] Refund 5",
        ),
        ("a.html", "<table><tr><td><font>a<tr><td><font>b</table>", "a\nb"),
        ("a.md", "Fee: 5<!-- cost 2 --> and `<!-- code -->`", "Fee: 5 and `<!-- code -->`"),
        ("a.md", "|Item|Fee|\n|-|-|\n|`x|y`|5|", "Item | Fee\n|`x|y`|5|"),
    ],
)
def test_markup_loses_no_value_and_shows_no_hidden_one(read, name, content, text):
    assert read(name, content) == [(None, text)]


def test_a_word_document_has_its_fields_values_and_its_footnotes_in_place(read):
    total = '<w:fldSimple w:instr="=SUM(ABOVE)"><w:r><w:t>139.90</w:t></w:r></w:fldSimple>'
    body = f'<w:p>{total}<w:r><w:footnoteReference w:id="2"/></w:r></w:p>' + paragraph("End", "Heading1")
    notes = f'<w:footnote w:id="2">{paragraph("Not for members.")}</w:footnote>'
    assert read("a.docx", docx(body, footnotes=notes)) == [
        (None, "139.90 [Not for members.]"),
        ("End", "End"),
    ]


def test_a_table_with_no_filter_shows_no_hidden_row_and_marks_what_is_struck_out(read):
    def edit(sheet):
        sheet.add_table(Table(displayName="Items", ref="A1:A3"))
        sheet.row_dimensions[2].hidden, sheet["A3"].font = True, Font(strike=True)

    assert read("a.xlsx", xlsx(["Item"], ["Secret"], ["Desk"], edit=edit)) == [("Prices", "Item\n~~Desk~~")]
