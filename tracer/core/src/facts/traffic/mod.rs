//! The facts of the causes that `traffic` finds. Each says which part of the time was the network's.

pub mod loss;
pub mod queues;
pub mod resets;
pub mod slow;
