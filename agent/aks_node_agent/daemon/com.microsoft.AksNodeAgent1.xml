<!DOCTYPE node PUBLIC "-//freedesktop//DTD D-BUS Object Introspection 1.0//EN"
  "http://www.freedesktop.org/standards/dbus/1.0/introspect.dtd">
<node>
  <interface name="com.microsoft.AksNodeAgent1">
    <property name="State" type="s" access="read"/>
    <property name="ExitCode" type="i" access="read"/>
    <property name="Error" type="s" access="read"/>
    <!-- name, state, seconds, detail -->
    <property name="Phases" type="a(ssds)" access="read"/>
    <!-- index, name, UUID, MIG mode, and instances: profile, start, size, UUID -->
    <property name="Gpus" type="a(usssa(suus))" access="read"/>
    <!-- The last Apply of this boot: job (0 if none), whether it has ended, exit code, error -->
    <property name="LastJob" type="(ubis)" access="read"/>

    <!-- The whole status as JSON. -->
    <method name="GetStatus">
      <arg name="status" type="s" direction="out"/>
    </method>
    <!-- Root only. An empty payload means the stored one.
         Options: mig_layout (s), mig_config (s: the text of a mig-parted file), force (b),
         rollback (b), when_busy (s: refuse, wait or evict), timeout (u: seconds). -->
    <method name="Apply">
      <arg name="payload" type="s" direction="in"/>
      <arg name="options" type="a{sv}" direction="in"/>
      <arg name="job" type="u" direction="out"/>
    </method>

    <signal name="PhaseChanged">
      <arg name="name" type="s"/>
      <arg name="state" type="s"/>
      <arg name="detail" type="s"/>
    </signal>
    <signal name="ApplyFinished">
      <arg name="job" type="u"/>
      <arg name="exit_code" type="i"/>
      <arg name="error" type="s"/>
    </signal>
  </interface>
</node>
