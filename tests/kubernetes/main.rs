//! The monitor in a real Kubernetes: etcd, the API server, the controllers, kube-proxy and the CNI
//! plugins, with the chart's arguments and permissions.

mod audit;
mod churn;
mod deploy;
mod fleet;
mod gate;
mod incident;
mod laptop;
mod manual;
mod plugin;
