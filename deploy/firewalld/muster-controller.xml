<?xml version="1.0" encoding="utf-8"?>
<service>
  <short>Muster controller</short>
  <description>Every host of the cluster calls the controllers here.</description>
  <port protocol="tcp" port="6827"/>
</service>
