use super::*;

#[test]
fn the_examples_load_with_no_problem() {
    let page = include_str!("../../../../docs/configuration.md");
    let blocks = page.split("```yaml\n").skip(1);
    let examples: Vec<&str> = blocks
        .filter_map(|block| block.split("```").next())
        .collect();
    assert!(examples.len() >= 3);
    for example in examples {
        let loaded = fresh(&[file("example.yaml", example)]);
        assert_eq!(loaded.problems, [], "{example}");
        assert!(!loaded.config.routes.is_empty(), "{example}");
    }
}
