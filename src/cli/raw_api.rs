//! Reads the Kubernetes API by path, as plain JSON.

use kube::Client;
use serde_json::Value;

pub async fn get(client: &Client, path: &str) -> kube::Result<Value> {
    client.request(http::Request::get(path).body(Vec::new()).map_err(kube::Error::HttpError)?).await
}

/// Reads every page.
pub async fn list(client: &Client, path: String) -> kube::Result<Vec<Value>> {
    let (mut objects, mut next) = (Vec::new(), String::new());
    loop {
        let mut page = get(client, &format!("{path}?limit=500&continue={next}")).await?;
        next = percent_encoding::utf8_percent_encode(
            page["metadata"]["continue"].as_str().unwrap_or_default(),
            percent_encoding::NON_ALPHANUMERIC,
        )
        .to_string();
        for mut object in page["items"].as_array_mut().map(std::mem::take).unwrap_or_default() {
            // Drop `managedFields`, which is about half of an object's size.
            object["metadata"]["managedFields"].take();
            objects.push(object);
        }
        if next.is_empty() {
            return Ok(objects);
        }
    }
}
