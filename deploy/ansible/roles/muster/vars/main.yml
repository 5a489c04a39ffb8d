---
muster_is_controller: "{{ inventory_hostname in muster_controller_hosts }}"
muster_units: "{{ (['muster-controller'] if muster_is_controller else []) + ['muster-agent'] }}"
muster_state: "{{ muster_environment.MUSTER_STATE | default('/var/lib/muster') }}"
muster_certificate: "{{ muster_state }}/credentials/agent/host.pem"
