use byway_config::load_as_cluster;

use super::*;

pub fn examples() -> Vec<&'static str> {
    let pages = [
        include_str!("../../../../docs/configuration.md"),
        include_str!("../../../../docs/routing.md"),
        include_str!("../../../../docs/teams.md"),
    ];
    let blocks = pages.iter().flat_map(|it| it.split("```yaml\n").skip(1));
    let examples: Vec<&str> = blocks
        .filter_map(|block| block.split("```").next())
        .collect();
    assert!(examples.len() >= 5);
    examples
}

#[test]
fn the_examples_load_with_no_problem() {
    for example in examples() {
        let loaded = load_as_cluster(&[file("example.yaml", example)], &[], "byway");
        assert_eq!(loaded.problems, [], "{example}");
        assert!(!loaded.config.routes.is_empty(), "{example}");
    }
}
