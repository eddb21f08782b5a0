//! Conversions between the core's types and their stored forms.

use std::{
    collections::{BTreeMap, BTreeSet},
    net::{IpAddr, SocketAddr},
    ops::RangeInclusive,
    sync::Arc,
};

use bytes::Bytes;
use ipnet::IpNet;

/// The stored form of `T`.
pub trait Stored<T> {
    fn store(value: &T) -> Self;
    fn load(self) -> T;
}

/// Declares stored structs and enums, each for the type of the same name in the module `$model`.
///
/// Fields and variants are matched by name. A tuple variant's fields are given names here, which are
/// not stored.
macro_rules! stored {
    ($model:ident:) => {};
    ($model:ident: $(#[$doc:meta])* struct $name:ident {
        $($(#[$attribute:meta])* $field:ident: $type:ty,)*
    } $($rest:tt)*) => {
        $(#[$doc])*
        #[derive(serde::Serialize, serde::Deserialize)]
        pub struct $name {
            $($(#[$attribute])* pub $field: $type,)*
        }

        impl super::Stored<$model::$name> for $name {
            fn store($model::$name { $($field,)* }: &$model::$name) -> Self {
                Self { $($field: super::Stored::store($field),)* }
            }

            fn load(self) -> $model::$name {
                $model::$name { $($field: super::Stored::load(self.$field),)* }
            }
        }

        stored!($model: $($rest)*);
    };
    ($model:ident: $(#[$doc:meta])* enum $name:ident {
        $($variant:ident $(($($item:ident: $item_type:ty),*))? $({ $($field:ident: $type:ty),* })?,)*
    } $($rest:tt)*) => {
        #[derive(serde::Serialize, serde::Deserialize)]
        $(#[$doc])*
        pub enum $name {
            $($variant $(($($item_type),*))? $({ $($field: $type),* })?,)*
        }

        impl super::Stored<$model::$name> for $name {
            fn store(value: &$model::$name) -> Self {
                match value {
                    $($model::$name::$variant $(($($item),*))? $({ $($field),* })? => Self::$variant
                        $(($(super::Stored::store($item)),*))?
                        $({ $($field: super::Stored::store($field)),* })?,)*
                }
            }

            fn load(self) -> $model::$name {
                match self {
                    $(Self::$variant $(($($item),*))? $({ $($field),* })? => $model::$name::$variant
                        $(($(super::Stored::load($item)),*))?
                        $({ $($field: super::Stored::load($field)),* })?,)*
                }
            }
        }

        stored!($model: $($rest)*);
    };
}

macro_rules! stored_as_itself {
    ($($type:ty),*) => {$(
        impl Stored<$type> for $type {
            fn store(value: &Self) -> Self {
                value.clone()
            }

            fn load(self) -> Self {
                self
            }
        }
    )*};
}

stored_as_itself!(bool, i8, u8, u16, u32, u64, i64, String, Bytes, IpAddr, IpNet, SocketAddr);
stored_as_itself!(RangeInclusive<u16>, BTreeSet<SocketAddr>, BTreeSet<u32>);

impl Stored<Arc<str>> for String {
    fn store(value: &Arc<str>) -> Self {
        value.to_string()
    }

    fn load(self) -> Arc<str> {
        self.into()
    }
}

impl<T, S: Stored<T>> Stored<Arc<T>> for S {
    fn store(value: &Arc<T>) -> Self {
        <S as Stored<T>>::store(value)
    }

    fn load(self) -> Arc<T> {
        Arc::new(Stored::<T>::load(self))
    }
}

impl<T, S: Stored<T>> Stored<Box<T>> for Box<S> {
    fn store(value: &Box<T>) -> Self {
        Box::new(S::store(value))
    }

    fn load(self) -> Box<T> {
        Box::new(S::load(*self))
    }
}

impl<T, S: Stored<T>> Stored<Option<T>> for Option<S> {
    fn store(value: &Option<T>) -> Self {
        value.as_ref().map(S::store)
    }

    fn load(self) -> Option<T> {
        self.map(S::load)
    }
}

impl<T, S: Stored<T>> Stored<Vec<T>> for Vec<S> {
    fn store(value: &Vec<T>) -> Self {
        value.iter().map(S::store).collect()
    }

    fn load(self) -> Vec<T> {
        self.into_iter().map(S::load).collect()
    }
}

impl<T, E, S: Stored<T>, F: Stored<E>> Stored<Result<T, E>> for Result<S, F> {
    fn store(value: &Result<T, E>) -> Self {
        value.as_ref().map(S::store).map_err(F::store)
    }

    fn load(self) -> Result<T, E> {
        self.map(S::load).map_err(F::load)
    }
}

impl<A, B, S: Stored<A>, T: Stored<B>> Stored<(A, B)> for (S, T) {
    fn store((first, second): &(A, B)) -> Self {
        (S::store(first), T::store(second))
    }

    fn load(self) -> (A, B) {
        (S::load(self.0), T::load(self.1))
    }
}

impl<K: Ord, V, S: Stored<K>, T: Stored<V>> Stored<BTreeMap<K, V>> for Vec<(S, T)> {
    fn store(map: &BTreeMap<K, V>) -> Self {
        map.iter().map(|(key, value)| (S::store(key), T::store(value))).collect()
    }

    fn load(self) -> BTreeMap<K, V> {
        self.into_iter().map(|(key, value)| (S::load(key), T::load(value))).collect()
    }
}

impl<K: Ord, V, S: Stored<K> + Ord, T: Stored<V>> Stored<BTreeMap<K, V>> for BTreeMap<S, T> {
    fn store(map: &BTreeMap<K, V>) -> Self {
        map.iter().map(|(key, value)| (S::store(key), T::store(value))).collect()
    }

    fn load(self) -> BTreeMap<K, V> {
        self.into_iter().map(|(key, value)| (S::load(key), T::load(value))).collect()
    }
}
