//! The playground's files, which are embedded in the binary.

use axum::Router;
use axum::http::header;
use axum::routing::get;

/// The page may load and call only this server, and Trusted Types keep it from parsing a string as HTML.
const CONTENT_SECURITY_POLICY: &str = "default-src 'none'; script-src 'self'; style-src 'self'; connect-src 'self'; img-src data:; \
    base-uri 'none'; form-action 'none'; frame-ancestors 'none'; require-trusted-types-for 'script'";
const JAVASCRIPT_TYPE: &str = "text/javascript; charset=utf-8";
const FILES: [(&str, &str, &str); 8] = [
    ("/", "text/html; charset=utf-8", include_str!("index.html")),
    ("/playground/style.css", "text/css; charset=utf-8", include_str!("style.css")),
    ("/playground/api.js", JAVASCRIPT_TYPE, include_str!("api.js")),
    ("/playground/examples.js", JAVASCRIPT_TYPE, include_str!("examples.js")),
    ("/playground/main.js", JAVASCRIPT_TYPE, include_str!("main.js")),
    ("/playground/value_spans.js", JAVASCRIPT_TYPE, include_str!("value_spans.js")),
    ("/playground/result.js", JAVASCRIPT_TYPE, include_str!("result.js")),
    ("/playground/snippets.js", JAVASCRIPT_TYPE, include_str!("snippets.js")),
];

pub fn build_router<S: Clone + Send + Sync + 'static>() -> Router<S> {
    FILES.into_iter().fold(Router::new(), |router, (path, content_type, content)| {
        let headers = [
            (header::CONTENT_TYPE, content_type),
            (header::CONTENT_SECURITY_POLICY, CONTENT_SECURITY_POLICY),
            (header::X_CONTENT_TYPE_OPTIONS, "nosniff"),
            (header::CACHE_CONTROL, "no-cache"),
        ];
        router.route(path, get((headers, content)))
    })
}
