source "${BASH_SOURCE%/*}/install.bash"
add_qos bulk
add_account physics
add_account chemistry QOS=normal,bulk
add_user daemon physics
add_user daemon chemistry
wait_for yes as daemon bash -c 'sbatch --test-only -A chemistry --wrap true && echo yes'
at_exit scontrol delete ReservationName=course
scontrol create reservation ReservationName=course StartTime=now Duration=3-0 Nodes=n4 Users=daemon >&2
printf '#!/bin/sh\necho $PROJECT $ADDED\n' >solve.sh

keys='Account QOS AdminComment Comment Licenses Requeue Nice MailUser Reservation'
try "$keys" as daemon --wrap true
try "$keys" as daemon -A chemistry --mail-type=END solve.sh a b
try "$keys" as daemon -A chemistry -q normal -L solver:1 --network=fast solve.sh
try "$keys" as daemon --comment=course -d singleton --wrap true
try "$keys" as daemon -J urgent --wrap true
try "$keys" as daemon --wrap 'echo rm -rf /'
echo chemistry >blocked
try "$keys" as daemon -A chemistry --wrap true
show as daemon srun -A chemistry true
as daemon srun -A physics echo one two 2>&1 | grep -v resources

PROJECT=p1 finished A solve.sh
wait_acct "$A"
sacct -nPX -j "$A" -o WCKey,AdminComment

label B "$(as daemon sbatch --parsable -J review --wrap true)"
wait_reason "$B" JobHeldUser
show as daemon scontrol release "$B"
show scontrol update JobId="$B" Account=chemistry
fields job "$B" Account Comment
show scontrol release "$B"
wait_done "$B"
