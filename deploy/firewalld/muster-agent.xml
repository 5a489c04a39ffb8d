<?xml version="1.0" encoding="utf-8"?>
<service>
  <short>Muster agent</short>
  <description>Other nodes, and hosts that run srun, salloc or sbcast, reach a node's steps here.</description>
  <port protocol="tcp" port="6830"/>
</service>
