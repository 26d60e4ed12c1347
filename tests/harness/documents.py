"""Makes small documents."""

import zipfile
from io import BytesIO

import openpyxl


def folder_of(path, files):
    for name, content in files.items():
        (path / name).parent.mkdir(parents=True, exist_ok=True)
        (path / name).write_bytes(content.encode() if isinstance(content, str) else content)
    return path


def pdf(*pages):
    """The least that is a PDF with text."""
    font = "/Resources<</Font<</F<</Type/Font/Subtype/Type1/BaseFont/Helvetica>>>>>>"
    kids = " ".join(f"{3 + 2 * n} 0 R" for n in range(len(pages)))
    objects = ["<</Type/Catalog/Pages 2 0 R>>", f"<</Type/Pages/Kids[{kids}]/Count {len(pages)}>>"]
    for text in (f"BT /F 12 Tf 50 700 Td ({page}) Tj ET" for page in pages):
        objects.append(
            f"<</Type/Page/Parent 2 0 R/MediaBox[0 0 612 792]{font}/Contents {len(objects) + 2} 0 R>>"
        )
        objects.append(f"<</Length {len(text)}>>\nstream\n{text}\nendstream")
    body, table = "%PDF-1.4\n", f"xref\n0 {len(objects) + 1}\n0000000000 65535 f \n"
    for number, content in enumerate(objects, 1):
        body, table = f"{body}{number} 0 obj\n{content}\nendobj\n", f"{table}{len(body):010} 00000 n \n"
    return f"{body}{table}trailer\n<</Root 1 0 R/Size {len(objects) + 1}>>\nstartxref\n{len(body)}\n%%EOF\n".encode()


def saved(document):
    document.save(file := BytesIO())
    return file.getvalue()


def xlsx(*rows, edit=lambda sheet: None):
    sheet = (book := openpyxl.Workbook()).active
    sheet.title = "Prices"
    for row in rows:
        sheet.append(row)
    edit(sheet)
    return saved(book)


def paragraph(text, style="Normal"):
    return f'<w:p><w:pPr><w:pStyle w:val="{style}"/></w:pPr><w:r><w:t>{text}</w:t></w:r></w:p>'


def docx(body, footer="", footnotes=""):
    """The least that is a Word document."""
    space = 'xmlns:w="http://schemas.openxmlformats.org/wordprocessingml/2006/main"'
    with zipfile.ZipFile(file := BytesIO(), "w", zipfile.ZIP_DEFLATED) as archive:
        archive.writestr("word/document.xml", f"<w:document {space}><w:body>{body}</w:body></w:document>")
        archive.writestr("word/footnotes.xml", f"<w:footnotes {space}>{footnotes}</w:footnotes>")
        archive.writestr("word/footer1.xml", f"<w:ftr {space}>{footer}</w:ftr>")
    return file.getvalue()
