<?xml version="1.0" encoding="utf-8"?>
<service>
  <short>Muster log replication</short>
  <description>Controllers call each other here. No other host needs it.</description>
  <port protocol="tcp" port="6828"/>
</service>
