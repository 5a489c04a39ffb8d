# What Open OnDemand asks about nodes, partitions and accounts.
started A -w n3 -c 4 --gres=gpu:1
show sinfo '-aho %F/%C'
show sinfo -ahNO nodehost:10,gres:24,gresused:32,statelong
sinfo -ho '%c %n %f' | sort
sinfo -M test -ho '%c %n %f' | sort
scontrol show part -o | cut -d' ' -f1
echo "words that are not Key=value: $(scontrol show part -o | tr ' ' '\n' | grep -cvE '^[A-Za-z]+=.|^$')"
show sacctmgr -nP show users withassoc format=account,qos where user=root cluster=test
