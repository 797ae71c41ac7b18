//! The `roce` net plugin: RDMA over Ethernet. `anyccl-verbs` does the work.

anyccl_plugin_api::export_net!("roce", anyccl_verbs::Roce, messages, direct; fence, options, regions, resends);
