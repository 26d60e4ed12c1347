import pytest

from aw_ledger.backlog import Terms
from aw_serve.settings import SettingsError
from aw_serve.tenants.tenants import Tenants

GOOD = """\
default: {weight: 2, max_queued: 10, daily_cost_usd: 5}
tenants:
  acme: {weight: 0.5, max_concurrency: 50, requests_per_minute: 600}  # Café
  "007": {max_queued: null, daily_cost_usd: null}
  default:
"""


@pytest.mark.parametrize("content", [GOOD.encode(), GOOD.replace("\n", "\r\n").encode("utf-8-sig")])
def test_a_named_tenant_takes_from_the_default_what_it_doesnt_set(tmp_path, content):
    (path := tmp_path / "tenants.yaml").write_bytes(content)
    tenants, names = Tenants(path), ("acme", "007", "default", "other")
    assert [tenants.table[name] for name in names] == [
        Terms(0.5, 50, 600, 10),
        Terms(2),
        Terms(2, max_queued=10),
        Terms(2, max_queued=10),
    ]
    assert [tenants.daily_cost(name) for name in names] == [5, None, 5, 5]
    assert [tenants.label(name) for name in names] == ["acme", "007", "default", "(other)"]


@pytest.mark.parametrize(
    ("content", "said"),
    [
        ("", "write `default: {}`"),
        ("acme: {weight: 3}", "acme: unknown key; the keys here are default, tenants"),
        ("tenants: [acme]", "tenants: should map names"),
        ("tenants: {acme: 3}", "tenants.acme: should be a mapping"),
        ("tenants: {acme: {wieght: 3}}", "tenants.acme.wieght: unknown key; the keys here are weight, "),
        ("tenants: {007: {}}", "quote one like a number"),
        ("tenants: {acme corp: {}}", "tenants.acme corp: a tenant's name is"),
        ("tenants: {a: {}, a: {}}", "duplicate key"),
        ("default: {max_queued: 10,000}", "default: write numbers with no commas"),
        ("default: {max_queued: none}", "for no limit, write null"),
        ("default:\n  weight:\xa02", "no-break spaces"),
        ("default: {weight: 0}", "default.weight: should be greater"),
        ("default: {weight: .inf}", "default.weight: should be a finite"),
        ("default: {max_queued: -1}", "default.max_queued: should be greater"),
        ("default: {max_concurrency: true}", "default.max_concurrency: should be a valid integer"),
        ("default: {daily_cost_usd: $20}", "default.daily_cost_usd: should be a valid number"),
    ],
)
def test_a_bad_file_stops_the_start_with_its_cause(tmp_path, content, said):
    (path := tmp_path / "tenants.yaml").write_text(content)
    with pytest.raises(SettingsError, match=r"^AW_SERVE_TENANTS: .*tenants\.yaml: ") as raised:
        Tenants(path)
    assert said in str(raised.value)
