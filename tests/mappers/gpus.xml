<?xml version="1.0" encoding="UTF-8"?>
<!DOCTYPE topology SYSTEM "hwloc2.dtd">
<topology version="2.0">
  <object type="Machine" os_index="0" cpuset="0x0000000f" complete_cpuset="0x0000000f" nodeset="0x00000003" complete_nodeset="0x00000003" allowed_cpuset="0x0000000f" allowed_nodeset="0x00000003" gp_index="22">
    <object type="Package" os_index="0" cpuset="0x00000003" complete_cpuset="0x00000003" nodeset="0x00000001" complete_nodeset="0x00000001" gp_index="10">
      <object type="NUMANode" os_index="0" cpuset="0x00000003" complete_cpuset="0x00000003" nodeset="0x00000001" complete_nodeset="0x00000001" gp_index="2"/>
      <object type="Core" os_index="0" cpuset="0x00000001" complete_cpuset="0x00000001" nodeset="0x00000001" complete_nodeset="0x00000001" gp_index="4">
        <object type="PU" os_index="0" cpuset="0x00000001" complete_cpuset="0x00000001" nodeset="0x00000001" complete_nodeset="0x00000001" gp_index="3"/>
      </object>
      <object type="Core" os_index="1" cpuset="0x00000002" complete_cpuset="0x00000002" nodeset="0x00000001" complete_nodeset="0x00000001" gp_index="6">
        <object type="PU" os_index="1" cpuset="0x00000002" complete_cpuset="0x00000002" nodeset="0x00000001" complete_nodeset="0x00000001" gp_index="5"/>
      </object>
      <object type="Bridge" bridge_type="0-1" depth="0" bridge_pci="0000:[80-80]" gp_index="9">
        <object type="PCIDev" pci_busid="0000:80:00.0" pci_type="0302 [10de:20b0] [0000:0000] a1" pci_link_speed="0.000000" gp_index="7"/>
        <object type="PCIDev" pci_busid="0000:80:01.0" pci_type="0302 [10de:20b0] [0000:0000] a1" pci_link_speed="0.000000" gp_index="8"/>
      </object>
    </object>
    <object type="Package" os_index="1" cpuset="0x0000000c" complete_cpuset="0x0000000c" nodeset="0x00000002" complete_nodeset="0x00000002" gp_index="21">
      <object type="NUMANode" os_index="1" cpuset="0x0000000c" complete_cpuset="0x0000000c" nodeset="0x00000002" complete_nodeset="0x00000002" gp_index="11"/>
      <object type="Core" os_index="2" cpuset="0x00000004" complete_cpuset="0x00000004" nodeset="0x00000002" complete_nodeset="0x00000002" gp_index="13">
        <object type="PU" os_index="2" cpuset="0x00000004" complete_cpuset="0x00000004" nodeset="0x00000002" complete_nodeset="0x00000002" gp_index="12"/>
      </object>
      <object type="Core" os_index="3" cpuset="0x00000008" complete_cpuset="0x00000008" nodeset="0x00000002" complete_nodeset="0x00000002" gp_index="15">
        <object type="PU" os_index="3" cpuset="0x00000008" complete_cpuset="0x00000008" nodeset="0x00000002" complete_nodeset="0x00000002" gp_index="14"/>
      </object>
      <object type="Bridge" bridge_type="0-1" depth="0" bridge_pci="0000:[10-10]" gp_index="20">
        <object type="PCIDev" pci_busid="0000:10:00.0" pci_type="0300 [1a03:2000] [0000:0000] a1" pci_link_speed="0.000000" gp_index="16"/>
        <object type="PCIDev" pci_busid="0000:10:01.0" pci_type="0302 [10de:20b0] [0000:0000] a1" pci_link_speed="0.000000" gp_index="17"/>
        <object type="PCIDev" pci_busid="0000:10:02.0" pci_type="0207 [15b3:101b] [0000:0000] a1" pci_link_speed="0.000000" gp_index="18"/>
        <object type="PCIDev" pci_busid="0000:10:03.0" pci_type="0302 [10de:20b0] [0000:0000] a1" pci_link_speed="0.000000" gp_index="19"/>
      </object>
    </object>
  </object>
</topology>
