//! `/metrics` and `/stats`: the same metrics in Prometheus's text format and as JSON.

use super::auth::TokenRole;
use super::error::ApiError;
use super::request::authenticate_request;
use super::state::ServerState;
use axum::extract::{Request, State};
use axum::http::header;
use axum::response::IntoResponse;
use axum::routing::get;
use axum::{Json, Router};
use prometheus::proto::{Histogram, MetricFamily, MetricType};
use prometheus::{TEXT_FORMAT, TextEncoder};
use serde_json::{Value, json};
use std::sync::Arc;

pub(super) fn build_routes() -> Router<Arc<ServerState>> {
    Router::new().route("/metrics", get(get_metrics)).route("/stats", get(get_stats))
}

async fn collect_metrics(state: &ServerState, request: Request) -> Result<Vec<MetricFamily>, ApiError> {
    authenticate_request(&request.into_parts().0, state, TokenRole::Admin).await?;
    Ok(state.registry.gather_metrics())
}

async fn get_metrics(State(state): State<Arc<ServerState>>, request: Request) -> Result<impl IntoResponse, ApiError> {
    let text = TextEncoder::new().encode_to_string(&collect_metrics(&state, request).await?).unwrap_or_default();
    Ok(([(header::CONTENT_TYPE, TEXT_FORMAT)], text))
}

/// Each label becomes a level of nesting.
async fn get_stats(State(state): State<Arc<ServerState>>, request: Request) -> Result<Json<Value>, ApiError> {
    let mut stats = json!({"uptime": state.started_at.elapsed().as_secs_f64()});
    for family in collect_metrics(&state, request).await? {
        for metric in family.get_metric() {
            let top = &mut stats[family.name().trim_start_matches("haip_")];
            *metric.get_label().iter().fold(top, |level, label| &mut level[label.value()]) =
                match family.get_field_type() {
                    MetricType::HISTOGRAM => summarize_histogram(metric.get_histogram()),
                    MetricType::GAUGE => json!(metric.get_gauge().get_value() as i64),
                    _ => json!(metric.get_counter().get_value() as u64),
                };
        }
    }
    Ok(Json(stats))
}

/// A percentile is the upper bound of its bucket, and `null` with no sample or beyond the last bucket.
fn summarize_histogram(histogram: &Histogram) -> Value {
    let count = histogram.get_sample_count();
    let percentile = |percent: u64| {
        let covers_percentile = |in_bucket: u64| count > 0 && in_bucket * 100 >= count * percent;
        histogram
            .get_bucket()
            .iter()
            .find(|bucket| covers_percentile(bucket.cumulative_count()))
            .map(|bucket| bucket.upper_bound())
    };
    json!({"count": count, "sum": histogram.get_sample_sum(), "p50": percentile(50), "p99": percentile(99)})
}
