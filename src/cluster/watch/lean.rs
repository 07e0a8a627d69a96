//! An object as the watches read it: without its `managedFields`.
//!
//! Whoever may write an object may nest that field deeper than the JSON parser goes. One such object would fail every
//! list of its kind, for all namespaces. The parser can skip a value of any depth.

use std::borrow::Cow;
use std::fmt;

use kube::Resource;
use kube::api::{ApiResource, ObjectMeta};
use kube::core::DynamicResourceScope;
use serde::de::{Error, IgnoredAny, MapAccess, Visitor};
use serde::{Deserialize, Deserializer};
use serde_json::{Map, Value};

#[derive(Clone, Debug, Deserialize)]
pub(super) struct Lean<Spec, Status> {
    #[serde(deserialize_with = "without_managed_fields")]
    pub metadata: ObjectMeta,
    pub spec: Option<Spec>,
    pub status: Option<Status>,
}

fn without_managed_fields<'de, D: Deserializer<'de>>(deserializer: D) -> Result<ObjectMeta, D::Error> {
    deserializer.deserialize_map(MetadataVisitor)
}

struct MetadataVisitor;

impl<'de> Visitor<'de> for MetadataVisitor {
    type Value = ObjectMeta;

    fn expecting(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str("an object's metadata")
    }

    fn visit_map<A: MapAccess<'de>>(self, mut fields: A) -> Result<ObjectMeta, A::Error> {
        let mut kept = Map::new();
        while let Some(key) = fields.next_key::<String>()? {
            if key == "managedFields" {
                fields.next_value::<IgnoredAny>()?;
            } else {
                kept.insert(key, fields.next_value()?);
            }
        }
        ObjectMeta::deserialize(Value::Object(kept)).map_err(A::Error::custom)
    }
}

impl<Spec, Status> Resource for Lean<Spec, Status> {
    type DynamicType = ApiResource;
    type Scope = DynamicResourceScope;

    fn kind(resource: &ApiResource) -> Cow<'_, str> {
        resource.kind.as_str().into()
    }

    fn group(resource: &ApiResource) -> Cow<'_, str> {
        resource.group.as_str().into()
    }

    fn version(resource: &ApiResource) -> Cow<'_, str> {
        resource.version.as_str().into()
    }

    fn plural(resource: &ApiResource) -> Cow<'_, str> {
        resource.plural.as_str().into()
    }

    fn meta(&self) -> &ObjectMeta {
        &self.metadata
    }

    fn meta_mut(&mut self) -> &mut ObjectMeta {
        &mut self.metadata
    }
}

#[cfg(test)]
mod tests {
    use k8s_openapi::api::core::v1::{Pod, PodSpec, PodStatus};
    use kube::api::{ObjectList, WatchEvent};

    use super::*;

    #[test]
    fn deeply_nested_managed_fields_fail_neither_a_list_nor_a_watch() {
        let deep = format!("{}{{}}{}", r#"{"f:a":"#.repeat(500), "}".repeat(500));
        let pod = format!(
            r#"{{"metadata":{{"managedFields":[{{"fieldsV1":{deep}}}],"name":"it"}},"spec":{{"nodeName":"a"}}}}"#
        );
        let list = format!(r#"{{"kind":"PodList","apiVersion":"v1","metadata":{{}},"items":[{pod}]}}"#);
        assert!(serde_json::from_str::<ObjectList<Pod>>(&list).unwrap_err().to_string().contains("recursion limit"));

        let listed = serde_json::from_str::<ObjectList<Lean<PodSpec, PodStatus>>>(&list).unwrap().items.remove(0);
        assert_eq!((listed.metadata.name.unwrap(), listed.spec.unwrap().node_name.unwrap()), ("it".into(), "a".into()));
        let event = format!(r#"{{"type":"ADDED","object":{pod}}}"#);
        assert!(matches!(serde_json::from_str(&event), Ok(WatchEvent::<Lean<PodSpec, PodStatus>>::Added(_))));
    }
}
