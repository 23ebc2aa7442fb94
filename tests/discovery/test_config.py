import re
import subprocess

import pytest

from heartbeat.cli.main import build
from heartbeat.core.errors import UsageError
from heartbeat.core.model.tuning import Tuning
from heartbeat.daemon.fleet_monitor import AT_START_ONLY
from heartbeat.monitor.config.settings import Config, GroupConfig, load_config
from heartbeat.monitor.config.typed import fields_of
from heartbeat.monitor.discovery.formats import is_target_list, parse_list
from tests.harness import HEARTBEAT, PATIENCE, ROOT


@pytest.fixture
def load(tmp_path):
    def load(text, **flags):
        (tmp_path / "c.yaml").write_text(text)
        return load_config(tmp_path / "c.yaml", {key.replace("_", "-"): flags[key] for key in flags})

    return load


def test_groups_inherit_what_they_do_not_set(load):
    config = load(
        "interval: 2s\nexit-code: 0\ntargets: [a, b]\ngroups:\n"
        "  007: &slow {interval: 1m, targets: b}\n"
        "  no: {<<: *slow, targets: [c], retention: 0}\n"
        "  plain:\n"
    )
    assert config.tunings() == (
        Tuning(interval=2, exit_code=0),
        {
            "007": Tuning(interval=60, exit_code=0),
            "no": Tuning(interval=60, exit_code=0, retention=0),
            "plain": Tuning(interval=2, exit_code=0),
        },
    )
    assert [(t.host, t.group) for t in config.fixed_targets()] == [("a", ""), ("b", "007"), ("c", "no")]


def test_a_flag_replaces_its_key(load):
    text = "interval: 2s\ntimeout: 3\ntargets: [a]\ndry-run: yes\ngroups: {g: {interval: 9s}}"
    config = load(text, interval="5s", targets=["b", "c"], dry_run="False")
    assert (config.interval, config.timeout, config.dry_run) == (5, 3, False)
    assert [target.host for target in config.fixed_targets()] == ["b", "c"]
    assert config.tunings()[1]["g"].interval == 9
    with pytest.raises(UsageError, match=r"^--interval: 'soon' is not a duration"):
        load(text, interval="soon")


def test_paths_start_at_the_file(load, tmp_path):
    config = load(
        "targets-file: hosts\nstate-dir: /var/x\n"
        "actions: {rules: [{name: r, for: 90, webhook: {url: 'http://127.0.0.1/', token-file: secret}}]}"
    )
    assert config.targets_file == (tmp_path / "hosts",)
    assert str(config.state_dir) == "/var/x"
    assert config.actions.rules[0].webhook.token_file == str(tmp_path / "secret")


ALIASES = "a0: &a0 [x, x]\n" + "".join(f"a{i + 1}: &a{i + 1} [*a{i}, *a{i}]\n" for i in range(30))


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ("", "c.yaml is empty"),
        ("\nintervall: 1s", "c.yaml:2: unknown key 'intervall'; did you mean 'interval'?"),
        (
            "groups:\n  g:\n    exit_code: 1",
            ":3: groups.g: unknown key 'exit_code'; did you mean 'exit-code'?",
        ),
        ("groups: {g: {listen: a}}", "groups.g: unknown key 'listen'"),
        ("interval: 1\ntimeout: 1\ninterval: 2", ":3: 'interval' is given twice, here and on line 1"),
        ("interval: 1\n---\ninterval: 2", ":3: a second YAML document"),
        ("interval:1s", "a space after each colon"),
        ("interval: 1ms", ":1: interval: '1ms' is too short"),
        ("interval: [1]", "expected one value, found a list"),
        ("groups:\n\tg: {}", "spaces, not tabs"),
        ("straggler-factor: .nan", "not a factor"),
        ("straggler-factor: 1,5", "such as 1.5"),
        ("exit-code: 256", "0 to 255"),
        ("dry-run: ture", "did you mean 'true'?"),
        ("dry-run:", "found nothing"),
        ("shard: 2/2", "count from 0"),
        ("targets:\n- a\n- b:x", ":3: targets[1]: 'b:x' is not a target"),
        ("dns: 10.0.0.1", "not one DNS name"),
        ("dns-srv: _a._tcp.b:80", "their own ports"),
        ("dns-server: ns1", "its IP address"),
        ("http-sd: ftp://user:secret@a", "not a URL"),
        ("shutdown-timeout: 10s\ngroups: {g: {interval: 1m}}", "groups.g: a shutdown-timeout of 10 s"),
        (
            "actions:\n  rules:\n  - name: r\n    fro: 1m",
            ":4: actions.rules[0]: unknown key 'fro'; did you mean 'for'?",
        ),
        ("actions:\n  rules:\n  - name: r", ":3: actions.rules[0]: rule 'r' needs exactly one"),
        ("actions: {rules: [{shutdown: group}]}", "'name' is missing"),
        ("actions: {rules: [{name: r, command: scancel 42}]}", "command: expected a list"),
        ("actions: {rules: [{name: r, shutdown: group, groups: }]}", "groups: expected one value"),
        ("actions: {rules: [{name: r, webhook: 'http://a/secret'}]}", "webhook: expected 'key: value'"),
        ("targets: !include more.yaml", "the tag '!include'"),
        ("targets: *all", "no earlier anchor"),
        ("targets: " + "[" * 500, "deep"),
        (ALIASES, "more than 1,000,000 values"),
    ],
    ids=lambda text: text[:30],
)
def test_faults_name_their_place_and_no_secret(load, text, message):
    with pytest.raises(UsageError) as caught:
        load(text)
    assert message in str(caught.value)
    assert "secret" not in str(caught.value)


def test_every_flag_is_a_key():
    flags = {flag.name.replace("_", "-") for flag in build("monitor").commands["monitor"].params}
    assert flags - {"config"} == set(fields_of(Config)) - {"groups", "actions"}


def test_the_manual_lists_every_key_with_its_default():
    page = (ROOT / "docs/reference/configuration.md").read_text()
    rows = re.findall(r"^\| `([a-z-]+)` \| *(.*?) *\| *(yes)? *\| *(yes)? *\|", page, re.MULTILINE)
    assert sorted(key for key, *_ in rows) == sorted(fields_of(Config))
    assert {key for key, _, in_group, _ in rows if in_group} == set(fields_of(GroupConfig))
    documented = load_config(None, {key: text.strip("`") for key, text, *_ in rows if text.startswith("`")})
    assert documented.tunings() == Config().tunings()
    assert (documented.refresh, documented.shard) == (Config().refresh, Config().shard)
    assert {key.replace("-", "_") for key, _, _, reloads in rows if not reloads} == set(AT_START_ONLY)


@pytest.mark.parametrize("page", ["reference/configuration.md", "guides/fleet.md"])
def test_the_examples_in_the_manual_are_valid(load, page):
    examples = re.findall(r"```(?:yaml|json|text)\n(.*?)```", (ROOT / "docs" / page).read_text(), re.DOTALL)
    assert examples
    for text in examples:
        assert parse_list(text, page) if is_target_list(text) else load(text).sources()


def test_check_config(lab):
    (lab.folder / "hosts").write_text("n[1-3]:8\n")
    (lab.folder / "c.yaml").write_text("groups: {zoë: {targets-file: hosts}}")
    good = lab.cli("check-config", "c.yaml", "hosts", env={"PYTHONIOENCODING": "ascii"})
    assert good.returncode == 0, good.stderr
    assert "hosts:1: the 8 after the colon is ambiguous" in good.stdout
    assert "group zo\\xeb: n[1-3]:7411" in good.stdout
    assert "hosts: a valid list of 3 targets\n  no group" in good.stdout

    (lab.folder / "hosts").write_text("n1\nn[3-2]\n")
    bad = lab.cli("check-config", "c.yaml")
    assert (bad.returncode, bad.stdout, bad.stderr.count("\n")) == (2, "", 1)
    assert "hosts:2:" in bad.stderr


def test_check_config_tells_of_a_full_disk_in_one_line(lab):
    (lab.folder / "hosts").write_text("node1\n")
    with open("/dev/full", "w") as full:
        check = lab.spawn(HEARTBEAT, "check-config", "hosts", stdout=full, stderr=subprocess.PIPE, text=True)
    said = check.communicate(timeout=PATIENCE)[1]
    assert (check.returncode, said) == (
        2,
        "heartbeat: cannot write to standard output: No space left on device\n",
    )
