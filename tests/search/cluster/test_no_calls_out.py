import re

from search.privacy import TELEMETRY_OFF
from search.state import journal
from tests.search.cluster.conftest import IN_A_LAB, need
from tests.search.cluster.lab import CHECKOUT
from tests.search.commands import SPACE

pytestmark = IN_A_LAB

TRACE = "strace -f -qq --seccomp-bpf -e trace=bind,connect,sendto,sendmsg,sendmmsg -s 0 -o trace"
# Made of 127.0.0.0/8 or ::1, also in IPv6's spelling of an IPv4 address.
LOOPBACK = re.compile(r"(::ffff:)?127\.[\d.]+|::1")


def test_a_local_search_connects_to_loopback_only_and_sees_to_that_itself(lab):
    need("strace")
    machine = lab.machine("laptop", checkout=True, TMPDIR=f"/tmp/{'x' * 145}")
    for name in (*TELEMETRY_OFF, "AWS_EC2_METADATA_DISABLED"):
        del machine.variables[name]
    # Without this, a look-up of an outside name would fail before it showed in the trace.
    machine.run("echo 'hosts: files dns' > nsswitch && mount --bind nsswitch /etc/nsswitch.conf")
    machine.run("echo 'nameserver 127.0.0.53' > resolv && mount --bind resolv /etc/resolv.conf")
    (machine.home / "space.yaml").write_text(SPACE)

    search = f"python {CHECKOUT}/search/run.py --space space.yaml --trials 1 --set epochs=1 --test"
    machine.run(f"mkdir $TMPDIR && {TRACE} {search}")

    assert journal.read_run(machine.home / "runs" / "tiny").tests
    trace = (machine.home / "trace").read_text()
    calls = re.findall(r'(\w+)\(.*_port=htons\((\d+)\).*?"(.+?)"', trace)
    assert sum(call == "connect" for call, _, _ in calls) > 10
    assert not [call for call in calls if call[1] == "53" or not LOOPBACK.fullmatch(call[2])]
